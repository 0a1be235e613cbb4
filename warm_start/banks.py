"""Clean scenes on the device, and the worker processes that keep replacing them so that none is seen often."""

import math
import mmap
import multiprocessing
import os
import queue
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from warm_start.scenes.maker import KINDS, SceneMaker

WORKER_NICENESS = 10  # so that the process that feeds the GPU never waits for a core


class SceneBanks:
    """A ring buffer of float16 scenes for each kind. Its tensors never move, since CUDA graphs read them."""

    def __init__(self, capacities: Mapping[str, int], device: torch.device) -> None:
        self.device = device
        self.scenes = {
            kind: torch.ones(capacity, *KINDS[kind].shape, dtype=torch.half, device=device)
            for kind, capacity in capacities.items()
        }
        # Until a scene arrives, the first slot stands in for one.
        self.filled = {kind: torch.ones((), device=device) for kind in capacities}
        self.received = dict.fromkeys(capacities, 0)

    def add(self, kind: str, scene: np.ndarray) -> None:
        """Store a scene, in place of the oldest one if the bank is full."""
        bank = self.scenes[kind]
        bank[self.received[kind] % len(bank)].copy_(torch.from_numpy(scene))
        self.received[kind] += 1
        self.filled[kind].fill_(min(self.received[kind], len(bank)))

    def draw(self, kind: str, count: int) -> Tensor:
        """Draw scenes (count, plane, y, x) with replacement."""
        bank = self.scenes[kind]
        indices = (torch.rand(count, device=self.device) * self.filled[kind]).long()
        return bank[indices.clamp(max=len(bank) - 1)]


def fill_banks(count: int, seed: int) -> SceneBanks:
    """Make `count` scenes of each kind in this process, for training on the processor."""
    banks = SceneBanks(dict.fromkeys(KINDS, count), torch.device("cpu"))
    maker = SceneMaker(np.random.default_rng(seed))
    for kind in KINDS:
        for _ in range(count):
            banks.add(kind, maker.make(kind))
    return banks


class SceneWorkers:
    """Processes that make scenes into shared memory until the program ends. They fork, so start them before CUDA."""

    def __init__(self, capacities: Mapping[str, int], worker_count: int, seed: int) -> None:
        self.slots = {kind: _allocate_shared((capacity, *KINDS[kind].shape)) for kind, capacity in capacities.items()}
        context = multiprocessing.get_context("fork")
        self.finished: multiprocessing.Queue[tuple[str, int]] = context.Queue()
        self.counters = {kind: context.Value("q", 0) for kind in capacities}
        for number in range(worker_count):
            context.Process(target=self._work, args=(seed, number), daemon=True).start()

    def deliver(self, banks: SceneBanks, max_count: int) -> None:
        """Copy finished scenes to the banks, without waiting for more."""
        for _ in range(max_count):
            try:
                kind, slot = self.finished.get_nowait()
            except queue.Empty:
                return
            banks.add(kind, self.slots[kind][slot])

    def _work(self, seed: int, number: int) -> None:
        os.nice(WORKER_NICENESS)
        torch.set_num_threads(1)
        maker = SceneMaker(np.random.default_rng([seed, number]))
        while True:
            kind = maker.choose_kind()
            scene = maker.make(kind)
            counter = self.counters[kind]
            with counter.get_lock():
                slot = counter.value % len(self.slots[kind])
                counter.value += 1
            # torch converts to float16 faster than NumPy does.
            torch.from_numpy(self.slots[kind][slot]).copy_(torch.from_numpy(scene))
            self.finished.put((kind, slot))


def _allocate_shared(shape: tuple[int, ...]) -> np.ndarray:
    """Allocate a float16 array that forked processes share."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(np.float16).itemsize)
    return np.frombuffer(memory, np.float16).reshape(shape)
