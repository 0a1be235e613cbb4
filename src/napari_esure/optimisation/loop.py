"""The training loop that denoising and reconstruction share.

A `TrainingStep` updates the weights once. A `TrainingLoop` repeats it until a `Budget` of steps or seconds is used up.
Meanwhile the learning rate rises through a short warm-up and then decays linearly, and an exponential moving average
(EMA) of the weights can be kept. The loss and any validation are the caller's.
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

# After the warm-up, the learning rate is the nominal one times (DECAY_INTERCEPT - the used fraction of the budget).
DECAY_INTERCEPT = 1.05  # a little over 1, so that the last steps still learn, at 5% of the nominal rate
# At step t, the EMA moves EMA_SPEED / t of the way to the current weights.
EMA_SPEED = 8  # so it averages over about the last eighth of the steps, however long the run is


@dataclass(frozen=True)
class Budget:
    """The length of a training run, which ends at whichever limit comes first. Either may be infinite.

    Attributes
    ----------
    steps : float
        The maximum number of steps.
    seconds : float
        The maximum time.
    """

    steps: float
    seconds: float

    @classmethod
    def from_settings(cls, settings: Settings | ReconstructionSettings, default_steps: int) -> Self:
        """Return the budget that the user set, or else the default number of steps.

        There is a time limit only if the user gave one, since the result then depends on the machine's speed. With a
        time limit, the default number of steps does not apply.
        """
        if settings.time is None:
            return cls(settings.steps or default_steps, math.inf)
        return cls(settings.steps or math.inf, settings.time)

    def fraction_used(self, steps: int, seconds: float) -> float:
        """Return the fraction of the budget, from 0 to 1, that these steps and seconds use."""
        return min(max(steps / self.steps, seconds / self.seconds), 1)


class TrainingStep:
    """One step of training: a call computes a loss, updates the weights, and moves any EMA towards them.

    What changes from step to step, such as the learning rate, is held in tensors on the device. So the step can be
    recorded once as a CUDA graph, and then replayed (`cuda_graph.py`).

    Parameters
    ----------
    model : Model
        The model that is trained, in place.
    compute_loss : callable
        A function that draws a new batch, and returns the model's loss on that batch as a scalar.
    ema_model : Model, optional
        A copy of the model, whose weights are kept as the EMA of the model's.

    Attributes
    ----------
    optimiser : Optimiser
        The optimiser of the model's weights.
    ema_rate : scalar tensor
        The fraction of the way, from 0 to 1, that the EMA moves in the next step.
    """

    def __init__(self, model: Model, compute_loss: Callable[[], Tensor], ema_model: Model | None = None) -> None:
        self.model = model
        self.ema_model = ema_model
        # `body` is the hidden layers, `ends` the first and last layers, and `fusion` weighs neighbouring planes.
        self.optimiser = Optimiser(model.body, [model.ends, model.fusion])
        self.ema_rate = torch.zeros_like(self.optimiser.learning_rate)
        self._compute_loss = compute_loss
        self._weights = _list_float_weights(model)
        self._ema_weights = None if ema_model is None else _list_float_weights(ema_model)

    def __call__(self) -> None:
        self.optimiser.step(self._compute_loss())
        if self._ema_weights is not None:
            changes = torch._foreach_sub(self._weights, self._ema_weights)
            torch._foreach_mul_(changes, self.ema_rate)
            torch._foreach_add_(self._ema_weights, changes)


class TrainingLoop:
    """The progress of a training run. The caller calls `take_step` until `fraction_done` reaches 1.

    Parameters
    ----------
    step : TrainingStep
        The step that is repeated.
    budget : Budget
        The length of the run.
    learning_rate : float
        The nominal learning rate, which is about the peak. The caller may change it between steps.
    warm_up_steps : int
        The number of steps over which the learning rate rises linearly from 0.
    generator : torch.Generator, optional
        The generator from which the step draws all its random numbers. Passing one that is on a CUDA card turns on the
        replay of the step as a CUDA graph. A replay runs no Python code, so pass None if the step has any effect
        outside the device.

    Attributes
    ----------
    taken : int
        The number of steps so far.
    seconds : float
        The time so far.
    fraction_done : float
        The fraction of the budget that is used.
    """

    def __init__(
        self,
        step: TrainingStep,
        budget: Budget,
        learning_rate: float,
        warm_up_steps: int,
        generator: torch.Generator | None = None,
    ) -> None:
        self.learning_rate = learning_rate
        self.taken = 0
        self.seconds = 0.0
        self.fraction_done = 0.0
        self._budget = budget
        self._warm_up_steps = warm_up_steps
        self._generator = generator
        self._start = time.perf_counter()
        self.set_step(step)

    def set_step(self, step: TrainingStep) -> None:
        """Use this step for the rest of the run, for example to go back to earlier weights."""
        self.step = step
        self._graphed = None
        if self._generator is not None and GraphedStep.suits(self._generator.device):
            self._graphed = GraphedStep(step, self._generator)

    def take_step(self) -> Notice | None:
        """Take one step, and return anything that the user should be told of it."""
        # The budget may be one of time, so the number of steps that are left is estimated from the pace so far.
        steps_left = self.taken * (1 - self.fraction_done) / self.fraction_done if self.fraction_done else 0
        self.taken += 1
        warm_up = self.taken / self._warm_up_steps
        decay = DECAY_INTERCEPT - self.fraction_done
        self.step.optimiser.learning_rate.fill_(self.learning_rate * min(warm_up, decay))
        self.step.ema_rate.fill_(min(EMA_SPEED / self.taken, 1))
        notice = None
        if self._graphed is None:
            self.step()
        else:
            notice = self._graphed.take(steps_left)
        self.seconds = time.perf_counter() - self._start
        self.fraction_done = self._budget.fraction_used(self.taken, self.seconds)
        return notice


def _list_float_weights(model: Model) -> list[Tensor]:
    """Return the tensors that can be averaged, which leaves out the counters of batch normalisation."""
    return [weight for weight in model.state_dict().values() if weight.is_floating_point()]
