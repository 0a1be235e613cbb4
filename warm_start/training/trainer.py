"""What the training of every network shares: the choice of tasks, the learning-rate schedule, and saving."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from warm_start.synthesis.sampler import Sampler
from warm_start.synthesis.sources import Sources
from warm_start.training.optimiser import GraphableOptimiser

WARM_UP_STEPS = 200
FINAL_RATE_FRACTION = 0.003  # of the peak learning rate, at the end of the schedule


class BatchSize(NamedTuple):
    """The number of patches in a batch, and their side in pixels."""

    patches: int
    side: int


class Step(NamedTuple):
    """A kind of training step. On a GPU, each kind is one CUDA graph."""

    task: str
    orientations: tuple[int, ...] = (0,)  # in which a denoiser restores each patch


class Trainer(ABC):
    """Trains one network on a random mixture of tasks.

    Parameters
    ----------
    task_probabilities : mapping
        The fraction of the steps that each task gets.
    batch_size : BatchSize, optional
        Replaces the size of every task's batches, which are meant for a GPU.
    """

    def __init__(
        self,
        sources: Sources,
        optimiser: GraphableOptimiser,
        task_probabilities: Mapping[str, float],
        peak_rate: float,
        batch_size: BatchSize | None,
    ) -> None:
        self.sources = sources
        self.optimiser = optimiser
        self.task_probabilities = task_probabilities
        self.peak_rate = peak_rate
        self.batch_size = batch_size
        self.rng = np.random.default_rng(0)
        self.step_count = 0
        self.reported_step_count = 0
        self.loss_sum = torch.zeros((), device=sources.banks.device)

    @abstractmethod
    def compute_loss(self, step: Step) -> Tensor:
        """Make a new batch, and return the network's loss on it."""

    @abstractmethod
    def collect_weights(self) -> dict[str, Tensor]:
        """Return the weights under the names that their file has."""

    def list_steps(self) -> list[Step]:
        """List every kind of step that `choose_step` can return."""
        return [Step(task) for task in self.task_probabilities]

    def choose_step(self, progress: float) -> Step:
        """Choose the next step, at a point of the schedule from 0 to 1."""
        task = self.rng.choice(list(self.task_probabilities), p=list(self.task_probabilities.values()))
        return Step(str(task))

    def advance_schedule(self, progress: float) -> None:
        """Count a step and set its learning rate, which rises during the warm-up and then falls linearly."""
        self.step_count += 1
        fraction = min(self.step_count / WARM_UP_STEPS, 1 + FINAL_RATE_FRACTION - progress)
        self.optimiser.learning_rate.fill_(self.peak_rate * fraction)

    def take_step(self, step: Step) -> None:
        """Make a batch and update the weights, without waiting for the device."""
        loss = self.compute_loss(step)
        self.optimiser.step(loss)
        self.loss_sum += loss.detach()

    def save(self, path: Path) -> None:
        """Save the weights as float16, and print the mean loss since they were last saved."""
        save_file({name: weight.half().contiguous().cpu() for name, weight in self.collect_weights().items()}, path)
        mean_loss = float(self.loss_sum) / max(self.step_count - self.reported_step_count, 1)
        print(f"{path.name}: step {self.step_count}, loss {mean_loss:.4f}", flush=True)
        self.loss_sum.zero_()
        self.reported_step_count = self.step_count

    def make_sampler(self, full_size: BatchSize) -> Sampler:
        """Make a sampler for batches of `full_size`, unless this trainer was given another size."""
        size = self.batch_size or full_size
        return Sampler(size.patches, size.side, self.sources.banks.device)
