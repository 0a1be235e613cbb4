"""What batches are made from: the banks of scenes, and tables that are drawn once on the host."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from napari_esure.data.context import SLOT_COUNT, Neighbourhood
from warm_start.banks import SceneBanks
from warm_start.scenes.fields import log_uniform
from warm_start.scenes.maker import KINDS
from warm_start.synthesis.kernels import KernelTable, make_kernel_table

MAX_UNSTRIDED_LENGTH = 20  # planes; in a longer stack, only every second or fourth one may be used


class Sources(NamedTuple):
    """Everything on the device that a task draws from."""

    banks: SceneBanks
    kernels: KernelTable
    # For "movie" and "volume", (row, 1 + SLOTS, plane): 1 where a plane is the target, or is in one of its windows.
    windows: dict[str, Tensor]


def make_sources(banks: SceneBanks, row_count: int, seed: int) -> Sources:
    """Draw tables with `row_count` rows each, on the banks' device."""
    rng = np.random.default_rng(seed)
    kernels = make_kernel_table(rng, row_count, banks.device)
    windows = {}
    for kind in ("movie", "volume"):
        rows = [_draw_windows(rng, KINDS[kind].shape[0]) for _ in range(row_count)]
        windows[kind] = torch.tensor(np.array(rows), device=banks.device)
    return Sources(banks, kernels, windows)


def _draw_windows(rng: Generator, length: int) -> np.ndarray:
    """Choose a target plane in a stack, and mark it and its temporal windows. Half of the stacks are cut short."""
    max_planes = int(log_uniform(rng, 2, 50)) if rng.random() < 0.5 else length
    direction = rng.choice([1, -1])
    stride = rng.choice([1, 1, 1, 2, 4]) if length > MAX_UNSTRIDED_LENGTH else 1
    planes = np.arange(length)[:: direction * stride]
    start = rng.integers(max(len(planes) - max_planes, 0) + 1)
    planes = planes[start : start + max_planes]
    target = int(rng.integers(len(planes)))
    members = np.zeros((1 + SLOT_COUNT, length), np.float32)
    members[0, planes[target]] = 1
    for slot, window in enumerate(Neighbourhood().list_spans(target, len(planes)), start=1):
        members[slot, planes[window]] = 1
    return members
