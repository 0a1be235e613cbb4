"""When a training run ends.

The training loop that denoising and reconstruction share: a warm-up, a linear decay, and averaged weights.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from napari_esure.events import Notice
from napari_esure.networks.model import Model
from napari_esure.optimisation.cuda_graph import GraphedStep
from napari_esure.optimisation.optimiser import Optimiser
from napari_esure.settings import ReconstructionSettings, Settings

DECAY_START = 1.05  # of the learning rate, which then falls in a line to 0.05 of it
AVERAGING = 8  # the weights are averaged over about the last eighth of the steps taken


@dataclass(frozen=True)
class Budget:
    """Training ends after `steps` or `seconds`, whichever comes first. Either may be infinite."""

    steps: float
    seconds: float

    @classmethod
    def from_settings(cls, settings: Settings | ReconstructionSettings, default_steps: int) -> Self:
        """The clock counts only if the user gave a time, since the result then depends on the machine."""
        if settings.time is None:
            return cls(settings.steps or default_steps, math.inf)
        return cls(settings.steps or math.inf, settings.time)

    def fraction_used(self, steps: int, seconds: float) -> float:
        """Return how far the run has come, from 0 to 1."""
        return min(max(steps / self.steps, seconds / self.seconds), 1)


class StepResult:
    """Draws a batch, computes its loss, updates the weights, and moves any average towards them.

    What changes from step to step is held on the device, so one CUDA graph can replay it all.
    """

    def __init__(self, model: Model, compute_loss: Callable[[], Tensor], average: Model | None = None) -> None:
        self.model = model
        self.average = average
        self.optimiser = Optimiser(model.body, [model.ends, model.fusion])
        self.averaging = torch.zeros_like(self.optimiser.learning_rate)  # how far the average moves, from 0 to 1
        self._compute_loss = compute_loss
        self._weights = _float_weights(model)
        self._averages = None if average is None else _float_weights(average)

    def __call__(self) -> None:
        self.optimiser.step(self._compute_loss())
        if self._averages is not None:
            changes = torch._foreach_sub(self._weights, self._averages)
            torch._foreach_mul_(changes, self.averaging)
            torch._foreach_add_(self._averages, changes)


class TrainingLoop:
    """Takes steps until a budget is used up.

    Parameters
    ----------
    generator
        The one from which a step draws all its random numbers, if it does nothing else on the host. Only then is it
        replayed as a graph on CUDA.

    Attributes
    ----------
    taken, seconds
        The steps and the time so far.
    done : float
        The fraction of the budget that they have used.
    """

    def __init__(
        self,
        step: StepResult,
        budget: Budget,
        learning_rate: float,
        warm_up_steps: int,
        generator: torch.Generator | None = None,
    ) -> None:
        self.learning_rate = learning_rate
        self.taken = 0
        self.seconds = 0.0
        self.done = 0.0
        self._budget = budget
        self._warm_up_steps = warm_up_steps
        self._generator = generator
        self._start = time.perf_counter()
        self.go_on_with(step)

    def go_on_with(self, step: StepResult) -> None:
        """Take the remaining steps with other weights."""
        self.step = step
        self._graphed = None
        if self._generator is not None and GraphedStep.suits(self._generator.device):
            self._graphed = GraphedStep(step, self._generator)

    def take_step(self) -> Notice | None:
        """Take one step, and return anything that the user should be told of it."""
        steps_left = self.taken * (1 - self.done) / self.done if self.done else 0
        self.taken += 1
        fraction = min(self.taken / self._warm_up_steps, DECAY_START - self.done)
        self.step.optimiser.learning_rate.fill_(self.learning_rate * fraction)
        self.step.averaging.fill_(min(AVERAGING / self.taken, 1))
        notice = None
        if self._graphed is None:
            self.step()
        else:
            notice = self._graphed.take(steps_left)
        self.seconds = time.perf_counter() - self._start
        self.done = self._budget.fraction_used(self.taken, self.seconds)
        return notice


def _float_weights(model: Model) -> list[Tensor]:
    return [weight for weight in model.state_dict().values() if weight.is_floating_point()]
