"""The kinds of scene that training draws on, and a source of them."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from warm_start.scenes.dynamics import FRAME_COUNT, FRAME_SHAPE, FRAME_SIDE
from warm_start.scenes.fields import PLANE_SHAPE
from warm_start.scenes.movies import make_movie
from warm_start.scenes.others import make_other_scene
from warm_start.scenes.pictures import make_picture
from warm_start.scenes.specimens import make_specimen
from warm_start.scenes.volumes import VOLUME_SHAPE, make_volume

MAX_BRIGHTNESS = 30  # where typical bright parts are 1; a rare outlier would otherwise rule a batch
RECENT_PLANES = 41  # that are kept for movies to be made of


class Kind(NamedTuple):
    """A kind of scene, and its part in a full run."""

    shape: tuple[int, ...]  # (plane, y, x)
    capacity: int  # scenes that are kept on the GPU
    probability: float  # that a worker makes this kind next


KINDS = {
    "picture": Kind((3, *PLANE_SHAPE), capacity=8000, probability=0.13),
    "specimen": Kind((1, *PLANE_SHAPE), capacity=16000, probability=0.3),
    "other": Kind((1, *PLANE_SHAPE), capacity=8000, probability=0.15),
    "volume": Kind(VOLUME_SHAPE, capacity=4000, probability=0.12),
    "movie": Kind((FRAME_COUNT, *FRAME_SHAPE), capacity=3000, probability=0.3),
}
STILL_MAKERS = {"picture": make_picture, "specimen": make_specimen, "other": make_other_scene, "volume": make_volume}


class SceneMaker:
    """Makes scenes one after another. Movies reuse planes of the recent ones, which saves making new ones."""

    def __init__(self, rng: Generator) -> None:
        self.rng = rng
        self.recent_planes = deque([make_specimen(rng)], maxlen=RECENT_PLANES)

    def choose_kind(self) -> str:
        return str(self.rng.choice(list(KINDS), p=[kind.probability for kind in KINDS.values()]))

    def make(self, kind: str) -> np.ndarray:
        """Make a finite, non-negative scene (plane, y, x)."""
        scene = self._make_unchecked(kind)
        while not np.isfinite(scene).all():
            scene = self._make_unchecked(kind)
        if kind in STILL_MAKERS:
            self.recent_planes.append(scene[self.rng.integers(len(scene))])
        return scene.clip(0, MAX_BRIGHTNESS)

    def _make_unchecked(self, kind: str) -> np.ndarray:
        if kind in STILL_MAKERS:
            return STILL_MAKERS[kind](self.rng).reshape(KINDS[kind].shape)
        return make_movie(self.rng, self._crop_recent_plane(), self._crop_recent_plane())

    def _crop_recent_plane(self) -> np.ndarray:
        plane = self.recent_planes[self.rng.integers(len(self.recent_planes))]
        y, x = self.rng.integers(0, len(plane) - FRAME_SIDE + 1, 2)
        crop = np.rot90(plane[y : y + FRAME_SIDE, x : x + FRAME_SIDE], int(self.rng.integers(4)))
        return crop.astype(np.float32).clip(0, MAX_BRIGHTNESS)
