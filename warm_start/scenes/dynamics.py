"""The changes that a scene can undergo in a movie. Each takes frames (frame, y, x), and returns new ones."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage, signal

from warm_start.scenes.fields import MAX_ANGLE, log_uniform, random_field

FRAME_COUNT = 192  # enough to fill the farthest temporal windows on both sides of a frame
FRAME_SIDE = 96  # pixels; a training patch with its margins
FRAME_SHAPE = (FRAME_SIDE, FRAME_SIDE)
FLASH_SITES = 24  # in each frame


def draw_time_courses(rng: Generator, count: int) -> np.ndarray:
    """Draw smooth random functions of time (count, frame), with a variance near 1."""
    width = log_uniform(rng, 1, 80)
    smooth = ndimage.gaussian_filter1d(rng.normal(size=(count, FRAME_COUNT)), width, mode="wrap")
    return smooth * (3.5 * width) ** 0.5  # the filter divides the variance by 2 √π × width


def add_activity(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Add regions that light up at once and fade, as neurons do in calcium imaging, or that wax and wane."""
    count = int(log_uniform(rng, 2, 40))
    radius = log_uniform(rng, 1.5, 10)
    neurons = np.array([_draw_neuron(rng, radius) for _ in range(count)], np.float32)
    blur = log_uniform(rng, 0.5, 1.6)
    neurons = ndimage.gaussian_filter(neurons, (0, blur, blur))
    traces = _draw_calcium_traces(rng, count) if rng.random() < 0.8 else np.abs(draw_time_courses(rng, count))
    activity = np.tensordot(log_uniform(rng, 0.2, 2) * traces.T.astype(np.float32), neurons, 1)
    if rng.random() < 0.3:
        return frames * (1 + activity)
    background = frames * rng.uniform(0.2, 1)
    resting = rng.uniform(0, 1) * neurons.sum(0)
    return background + 0.5 * (activity + resting)


def add_flow(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Deform the frames smoothly, and sometimes add the jitter that registration leaves."""
    deformation = _draw_smooth_fields(rng, 2)
    drift = _draw_smooth_fields(rng, 2) + rng.normal(size=(2, 1, 1))
    velocities = draw_time_courses(rng, 2) * log_uniform(rng, 0.005, 0.7)
    paths = velocities.cumsum(1)
    paths -= paths.mean(1, keepdims=True)
    jitter = rng.normal(0, rng.choice([0, 0, 0.1, 0.4]), (FRAME_COUNT, 2, 1, 1))
    return _displace(frames, np.tensordot(paths.T, np.stack([deformation, drift]), 1) + jitter)


def add_beat(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Deform the frames periodically, as a heartbeat does."""
    stroke = log_uniform(rng, 0.3, 4) * _draw_smooth_fields(rng, 2)
    beat = np.sin(2 * np.pi * _list_times() / log_uniform(rng, 5, 60))
    return _displace(frames, beat[:, None] * stroke)


def add_particles(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Add spots that diffuse, and sometimes drift."""
    count = int(log_uniform(rng, 1, 30))
    steps = rng.normal(0, log_uniform(rng, 0.1, 2), (FRAME_COUNT, count, 2))
    drift_speed = rng.choice([0, log_uniform(rng, 0.1, 3)])
    steps += rng.normal(0, drift_speed, (count, 2))
    brightness = log_uniform(rng, 0.2, 2) * rng.uniform(0.5, 1, count)
    positions = (rng.uniform(0, FRAME_SIDE, (count, 2)) + steps.cumsum(0)) % FRAME_SIDE
    return _add_spots(frames, positions, brightness, width=log_uniform(rng, 0.9, 3))


def add_flashes(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Add events of one frame: at molecules that blink, or anywhere."""
    layout_count = rng.choice([1, FRAME_COUNT])
    positions = rng.uniform(0, FRAME_SIDE, (layout_count, FLASH_SITES, 2))
    is_on = rng.random((FRAME_COUNT, FLASH_SITES)) < log_uniform(rng, 0.01, 0.3)
    brightness = np.where(is_on, rng.lognormal(0, 0.5, is_on.shape), 0) * log_uniform(rng, 0.2, 2.5)
    return _add_spots(frames, positions, brightness, width=log_uniform(rng, 0.9, 3.5))


def add_shimmer(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Let the brightness of wide regions drift up and down."""
    amplitude = log_uniform(rng, 0.01, 0.2)
    change = np.tensordot(draw_time_courses(rng, 3).T, _draw_smooth_fields(rng, 3), 1)
    return (frames * np.exp(amplitude * change / 2)).astype(frames.dtype)


def add_voltage_spikes(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Make whole cells brighter or darker for a frame or two, as voltage indicators do."""
    height = random_field(rng, FRAME_SHAPE, size=log_uniform(rng, 30, 120), slope=5)
    labels, count = ndimage.label(height > rng.uniform(0, 1.2))
    spikes = rng.random((FRAME_COUNT, count + 1)) < log_uniform(rng, 0.01, 0.15)
    decay = rng.uniform(0, 0.6)
    traces = signal.lfilter([1], [1, -decay], spikes, axis=0) + 0.2 * draw_time_courses(rng, count + 1).T
    traces[:, 0] = 0  # the background
    change = ndimage.gaussian_filter(traces.astype(np.float32)[:, labels], (0, 1, 1))
    polarity = rng.choice([-1, 1])
    return frames * np.exp(polarity * log_uniform(rng, 0.03, 0.5) * change)


def add_wave(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Send pulses of brightness across the field."""
    arrival = log_uniform(rng, 0.3, 20) * random_field(rng, FRAME_SHAPE, size=300, slope=5)
    phase = rng.uniform(0, 200)
    period = log_uniform(rng, 8, 200)
    elapsed = (_list_times() - arrival + phase) % period
    rise = -np.expm1(-elapsed / log_uniform(rng, 0.3, 3))
    decay = np.exp(-elapsed / log_uniform(rng, 2, 25))
    return frames * (1 + log_uniform(rng, 0.1, 3) * (rise * decay))


def vary_illumination(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Scale whole frames by bleaching, flicker and a stimulus. Each of them is often absent."""
    bleaching = rng.choice([0, log_uniform(rng, 0.02, 1.5)])
    light = np.exp(-bleaching * np.linspace(0, 1, FRAME_COUNT))
    flicker = rng.choice([0, 0, 0, 0.01, 0.05])
    light *= np.exp(rng.normal(0, flicker, FRAME_COUNT))
    if rng.random() < 0.12:
        stimulus = log_uniform(rng, 0.03, 0.5)
        light *= np.exp(stimulus * np.sign(draw_time_courses(rng, 1)[0]))
    return (frames * light[:, None, None]).clip(0)


def _list_times() -> np.ndarray:
    return np.arange(FRAME_COUNT, dtype=np.float32)[:, None, None]


def _draw_smooth_fields(rng: Generator, count: int) -> np.ndarray:
    return np.stack([random_field(rng, FRAME_SHAPE, size=log_uniform(rng, 40, 300), slope=5) for _ in range(count)])


def _draw_neuron(rng: Generator, radius: float) -> np.ndarray:
    """Draw a cell body with a darker nucleus, and half of the time a dendrite."""
    y, x = np.indices(FRAME_SHAPE) - rng.uniform(0, FRAME_SIDE, (2, 1, 1))
    distance = np.hypot(y, x)
    own_radius = radius * rng.uniform(0.6, 1.4)
    relative_distance = distance / own_radius + 0.15 * random_field(rng, FRAME_SHAPE, size=30, slope=4)
    neuron = np.where(relative_distance < 1, 1.0, 0.0)
    neuron[relative_distance < 0.55] -= rng.uniform(0, 0.8)
    if rng.random() < 0.5:
        angle = rng.uniform(0, MAX_ANGLE)
        across = y * np.cos(angle) + x * np.sin(angle) + 2 * random_field(rng, FRAME_SHAPE, size=150, slope=5)
        brightness = rng.uniform(0.2, 1)
        length = rng.uniform(10, 40)
        neuron += brightness * np.exp(-((across / 0.8) ** 2) - (distance / length) ** 4)
    return neuron * rng.uniform(0.4, 1.2)


def _draw_calcium_traces(rng: Generator, count: int) -> np.ndarray:
    """Draw traces (count, frame) of random spikes, each with an exponential rise and decay."""
    is_spike = rng.random((count, FRAME_COUNT)) < log_uniform(rng, 0.003, 0.08)
    spikes = np.where(is_spike, rng.lognormal(0, 0.6, is_spike.shape), 0)
    decay = np.exp(-1 / log_uniform(rng, 1.5, 30))
    rise = np.exp(-1 / log_uniform(rng, 0.2, 2))
    return signal.lfilter([1 - rise], np.convolve([1, -decay], [1, -rise]), spikes)


def _displace(frames: np.ndarray, displacements: np.ndarray) -> np.ndarray:
    """Resample each frame at its displacements (frame, 2, y, x)."""
    grids = np.indices(FRAME_SHAPE) + displacements
    pairs = zip(frames, grids, strict=True)
    return np.stack([ndimage.map_coordinates(frame, grid, order=2, mode="mirror") for frame, grid in pairs])


def _add_spots(frames: np.ndarray, positions: np.ndarray, brightness: np.ndarray, width: float) -> np.ndarray:
    """Add Gaussian spots, whose positions broadcast to (frame, spot, 2) and brightness to (frame, spot)."""
    profiles = np.exp(-(((np.arange(FRAME_SIDE) - positions[..., None]) / width) ** 2) / 2)
    rows, columns = np.moveaxis(profiles, 2, 0)
    spots = (rows * brightness[..., None]).transpose(0, 2, 1) @ columns
    return (frames + spots).astype(frames.dtype)
