"""The reliable amplitude that a run reports for a real frame, against what becomes of spots that are added to it.

    python benchmarks/recovery.py RAW REFERENCE [RAW REFERENCE ...]

REFERENCE is the mean of many exposures of the scene in RAW. Spots of the reported width are added to it, at random
places, and their photons are added to the raw frame. That is then denoised anew, and compared with the reference.
"""

import sys
from pathlib import Path

import numpy as np

import napari_esure as ne
from napari_esure.quality.recovery.measure import FWHM_PER_SIGMA

MULTIPLES = np.array([1 / 3, 1 / 2, 0.7, 1, 1.4, 2, 3])  # of the reported limit; the spots' amplitudes
DRAWS = 12  # of the spots' places; the model is trained on the first
SPOTS_PER_DRAW = 140
MIN_DISTANCE = 14  # between spots, in their standard deviations
DISC_RADIUS = 2.7  # in standard deviations, as are the ring's
RING_RADII = (3.8, 5.8)


def draw_spots(rng, shape, sigma, amplitudes):
    """Return an image of scattered spots, and for each amplitude the weights that measure its spots."""
    y, x = np.indices(shape)
    image = np.zeros(shape)
    apertures = np.zeros((len(amplitudes), *shape))
    margin = RING_RADII[1] * sigma
    places = []
    for place in rng.uniform(margin, np.subtract(shape, margin), (20 * SPOTS_PER_DRAW, 2)):
        if len(places) == SPOTS_PER_DRAW or any(np.hypot(*(place - other)) < MIN_DISTANCE * sigma for other in places):
            continue
        level = len(places) % len(amplitudes)
        places.append(place)
        distance = np.hypot(y - place[0], x - place[1]) / sigma
        image += amplitudes[level] * np.exp(-(distance**2) / 2)
        disc = distance <= DISC_RADIUS
        ring = (distance > RING_RADII[0]) & (distance < RING_RADII[1])
        apertures[level] += disc - ring * disc.sum() / ring.sum()
    return image, apertures


def compare(raw_path, reference_path):
    """Print the reported and the measured limit of one frame."""
    raw = np.asarray(ne.open_stack(raw_path).data, float)
    reference = np.asarray(ne.open_stack(reference_path).data, float)
    (verdict,) = ne.examine(ne.train(raw, progress=False), raw, progress=False).verdicts
    curve = verdict.recovery["spots"]
    (noise,) = ne.estimate_noise(raw).channels
    amplitudes = curve.limit * MULTIPLES

    rng = np.random.default_rng(0)
    denoiser = None
    added = np.zeros(len(amplitudes))
    recovered = np.zeros(len(amplitudes))
    for _ in range(DRAWS):
        spots, apertures = draw_spots(rng, raw.shape, curve.width / FWHM_PER_SIGMA, amplitudes)
        gain = noise.photon_value
        noisy = raw + (gain * rng.poisson(spots / gain) if gain else spots)
        denoiser = denoiser or ne.train(noisy, progress=False)
        restored = denoiser.apply(noisy, passes=1, progress=False)
        added += (apertures * spots).sum((1, 2))
        recovered += (apertures * (restored - reference)).sum((1, 2))

    kept = recovered / added
    measured = np.interp(0.9, np.maximum.accumulate(kept), amplitudes)
    print(
        f"{Path(raw_path).stem}: reported {curve.limit:.3g}, measured {measured:.3g}, "
        f"ratio {curve.limit / measured:.2f}; kept {np.round(kept, 2)}",
        flush=True,
    )


if __name__ == "__main__":
    for paths in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        compare(*paths)
