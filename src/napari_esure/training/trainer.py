"""Training a denoiser on patches, with validation on held-out pixels.

The optimiser changes a working copy of the model. What is validated from time to time, and kept if it does well, is an
exponential moving average (EMA) of that copy's weights. If the loss diverges, training goes back to the best weights
so far and carries on at a lower learning rate.

The risk is the loss's estimate of the squared error, which needs no clean image.
"""

import copy
import logging

import numpy as np
import torch
from torch import Tensor

from napari_esure.data.arrays import to_device
from napari_esure.errors import InputError
from napari_esure.events import CurvePoint, Notice, Progress, Task
from napari_esure.losses.additive import SureLoss
from napari_esure.losses.batch import ring_mean
from napari_esure.networks.devices import has_bfloat16
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.model import Model
from napari_esure.networks.orientations import ORIENTATIONS
from napari_esure.noise.batch import BatchNoise
from napari_esure.optimisation.loop import TrainingLoop, TrainingStep
from napari_esure.training.patches import Patches
from napari_esure.training.schedule import Schedule
from napari_esure.training.validation import Validation, estimate_rmse, validate

logger = logging.getLogger(__name__)

# A validation costs as much as a step or two, so short runs have fewer.
VALIDATIONS = 8  # in a run, evenly spaced
VALIDATIONS_IF_SHORT = 2
SHORT_RUN_STEPS = 120  # a run of fewer steps is short
PREVIEW_STEPS = (20, 160)  # after these steps there is a validation in any case, so that a preview comes early

# Recovering from a loss that diverges. The values are empirical.
MAX_RECOVERIES = 3  # after these the noise model is taken to be at fault, and the run is given up
RECOVERY_DIVISOR = 3  # the learning rate is divided by it at each recovery

WARM_UP_STEPS = 10  # the learning rate rises over these, while the optimiser's running means are still poor
ORIENTATION_CYCLE = 1024  # steps; their flips and transposes are drawn beforehand, and repeat after this many


class Trainer:
    """The training of one model. It always holds the best weights so far, so it can be stopped and run again.

    Parameters
    ----------
    model : Model
        The starting weights.
    patches : Patches
        The training data.
    loss_function : SureLoss
        The loss that is minimised.
    seed : int
        The seed of the random patches, orientations and added noise.

    Attributes
    ----------
    best_model : Model
        The weights that were last accepted, or at first the starting ones.
    has_learnt : bool
        Whether any weights have been accepted.
    history : list of CurvePoint
        The training curve, with a point for each validation that did not diverge.
    steps : int
        The number of steps so far, over all runs.
    seconds : float
        The time that they took.
    """

    def __init__(self, model: Model, patches: Patches, loss_function: SureLoss, seed: int) -> None:
        self.patches = patches
        self.loss_function = loss_function
        self.best_model = model.to(patches.device).eval().requires_grad_(False)
        self.has_learnt = False
        self.history: list[CurvePoint] = []
        self.steps = 0
        self.seconds = 0.0
        self._generator = torch.Generator(patches.device).manual_seed(seed)
        orientations = np.random.default_rng(seed).integers(ORIENTATIONS, size=ORIENTATION_CYCLE)
        # They are kept on the device, so that a step copies nothing to it. The next step's orientation is the first.
        self._orientations = to_device(orientations, patches.device)
        self._held_out = patches.cut_held_out()

    def run(self, schedule: Schedule) -> Task[None]:
        """Continue training from the best weights so far, and yield progress, the training curve and warnings."""
        accepted = self._validate(self.best_model)  # always the validation of `best_model`
        if not self.history:
            yield self._record(self.best_model, accepted)
        # The validation with the lowest risk. The starting weights were not fitted to these data, so they do not count.
        lowest = accepted if self.has_learnt else None

        step = self._make_step(schedule.batch_size)
        # Passing the generator lets the loop replay the step as a CUDA graph.
        loop = TrainingLoop(step, schedule.budget, schedule.learning_rate, WARM_UP_STEPS, self._generator)
        earlier_seconds = self.seconds
        recoveries = 0
        while loop.fraction_done < 1:
            yield from self._train_until_validation(loop, schedule, earlier_seconds)
            ema_model = loop.step.ema_model
            assert ema_model is not None
            validation = self._validate(ema_model)
            if validation.has_diverged_from(accepted):
                recoveries += 1
                yield from self._restart_with_lower_learning_rate(loop, schedule, recoveries)
                continue
            if self._accepts(validation, accepted, lowest):
                self.best_model = copy.deepcopy(ema_model)
                self.has_learnt = True
                accepted = validation
                if lowest is None or validation.risk < lowest.risk:
                    lowest = validation
            yield self._record(ema_model, validation)

    def _train_until_validation(self, loop: TrainingLoop, schedule: Schedule, earlier_seconds: float) -> Task[None]:
        """Take steps until a validation is due, as it always is at the end of the run."""
        validations = VALIDATIONS_IF_SHORT if schedule.budget.steps < SHORT_RUN_STEPS else VALIDATIONS
        due_at = min(loop.fraction_done + 1 / validations, 1)
        while True:
            notice = loop.take_step()
            self.steps += 1
            self.seconds = earlier_seconds + loop.seconds
            if notice is not None:
                yield notice
            yield Progress("Training", loop.fraction_done)
            if loop.fraction_done >= due_at or loop.taken in PREVIEW_STEPS:
                return

    def _restart_with_lower_learning_rate(self, loop: TrainingLoop, schedule: Schedule, recoveries: int) -> Task[None]:
        """Go back to the best weights after the loss has diverged, or raise InputError if that is of no use."""
        has_ended_without_result = loop.fraction_done == 1 and not self.has_learnt
        if recoveries > MAX_RECOVERIES or has_ended_without_result:
            raise InputError(
                "The training loss runs away, which happens when the noise model does not fit the data. "
                "Check the noise estimate, and any noise settings that you gave."
            )
        yield Notice(
            "The training loss ran away; going back to the best weights at a lower learning rate.", warning=True
        )
        loop.set_step(self._make_step(schedule.batch_size))
        loop.learning_rate /= RECOVERY_DIVISOR

    def _accepts(self, validation: Validation, accepted: Validation, lowest: Validation | None) -> bool:
        """Return whether new weights replace the best ones, which they do unless they are measurably worse.

        `validation` is of the new weights, and `accepted` of the best ones. `lowest` is the accepted validation with
        the lowest risk; it is None until some trained weights are accepted, and the first always are.
        """
        if lowest is None:
            return True
        if validation.contradicts(accepted):
            logger.debug("After %d steps the adjacent planes show a larger error than before.", self.steps)
            return False
        return not validation.is_worse_than(lowest)

    def _make_step(self, batch_size: int) -> TrainingStep:
        """Return a step that trains a copy of the best weights."""
        model = copy.deepcopy(self.best_model).train().requires_grad_(True)
        model.low_precision = self.loss_function.divergence.allows_low_precision and has_bfloat16(self.patches.device)

        def compute_loss() -> Tensor:
            batch = self.patches.draw(batch_size, self._generator)
            orientation = self._take_orientation()

            def restore(y: Tensor, noise: BatchNoise, neighbours: Neighbours | None) -> Tensor:
                return model(y, noise, neighbours, orientation)

            terms = self.loss_function(restore, batch, self._generator)
            # A pixel's weight depends on the brightness around it (the ring mean), and so not on its own noise.
            weights = batch.loss_mask * batch.noise.loss_weight(ring_mean(batch.y))
            return (terms.risk * weights).mean()

        return TrainingStep(model, compute_loss, ema_model=copy.deepcopy(self.best_model))

    def _take_orientation(self) -> Tensor:
        """Return the next orientation. The cycle is advanced in place, so that a CUDA graph can replay this."""
        orientation = self._orientations[:1].clone()
        self._orientations.copy_(self._orientations.roll(-1))
        return orientation

    def _validate(self, model: Model) -> Validation:
        return validate(model, self._held_out, self.loss_function.for_validation())

    def _record(self, model: Model, validation: Validation) -> CurvePoint:
        """Add a point to the training curve, and return it."""
        estimated_rmse = estimate_rmse(model, self.patches) if self.loss_function.measures_error else None
        point = CurvePoint(self.steps, self.seconds, validation.risk, estimated_rmse, validation.true_rmse)
        self.history.append(point)
        return point
