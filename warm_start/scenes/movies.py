"""Movies: a still scene, and a random choice of the changes that it can undergo."""

import numpy as np
from numpy.random import Generator

from warm_start.scenes import dynamics
from warm_start.scenes.dynamics import FRAME_COUNT
from warm_start.scenes.fields import log_uniform

# The changes in the order in which they are applied, with the probability of each.
CHANGES_BEFORE_CUTS = {
    dynamics.add_activity: 0.5,
    dynamics.add_flow: 0.45,
    dynamics.add_particles: 0.3,
    dynamics.add_flashes: 0.25,
    dynamics.add_shimmer: 0.3,
}
CHANGES_AFTER_CUTS = {
    dynamics.add_activity: 0.15,  # a second time, which crowds the field
    dynamics.add_voltage_spikes: 0.1,
    dynamics.add_wave: 0.07,
    dynamics.add_beat: 0.04,
}
FADE_PROBABILITY = 0.2
CUT_PROBABILITY = 0.12


def make_movie(rng: Generator, still: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Make a movie (frame, y, x) of the plane `still`. A fade or a cut leads to the plane `other`."""
    frames = np.repeat(still[None].astype(np.float32), FRAME_COUNT, 0)
    if rng.random() < FADE_PROBABILITY:
        course = dynamics.draw_time_courses(rng, 1)[0]
        blend = np.clip(0.5 + 0.5 * course * log_uniform(rng, 0.1, 1), 0, 1)
        frames += blend[:, None, None] * (other - still)
    for change, probability in CHANGES_BEFORE_CUTS.items():
        if rng.random() < probability:
            frames = change(rng, frames)
    if rng.random() < CUT_PROBABILITY:
        for start in rng.integers(0, FRAME_COUNT, rng.integers(1, 12)):
            shot = np.rot90(other, int(rng.integers(4)))
            length = int(log_uniform(rng, 1, 100))
            frames[start : start + length] = shot
    frames = dynamics.vary_illumination(rng, frames)
    for change, probability in CHANGES_AFTER_CUTS.items():
        if rng.random() < probability:
            frames = change(rng, frames)
    return frames
