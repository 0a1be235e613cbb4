"""Training a denoiser, with checks on held-out pixels. It owns the best weights, so stopping it loses nothing."""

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
from napari_esure.networks.model import Model
from napari_esure.networks.orientations import ORIENTATIONS
from napari_esure.optimisation.loop import StepResult, TrainingLoop
from napari_esure.training.patches import Patches
from napari_esure.training.schedule import Schedule
from napari_esure.training.validation import Validation, estimated_rmse, validate

logger = logging.getLogger(__name__)

# A check of the held-out pixels costs as much as a step or two, so short runs have fewer.
CHECKS = 8
CHECKS_IF_SHORT = 2
SHORT_RUN_STEPS = 120
PREVIEW_STEPS = (20, 160)  # after which there is a check in any case, so that a preview comes early

MAX_RECOVERIES = 3  # from a loss that diverges, before the run is given up
RECOVERY_DIVISOR = 3  # of the learning rate, at each recovery

WARM_UP_STEPS = 10  # over which the learning rate rises
ORIENTATION_CYCLE = 1024  # steps, whose orientations are drawn beforehand and then repeat


class Trainer:
    def __init__(self, model: Model, patches: Patches, loss_function: SureLoss, seed: int) -> None:
        self.best = model.to(patches.device).eval().requires_grad_(False)
        self.history: list[CurvePoint] = []
        self.steps, self.seconds = 0, 0.0
        self.has_learnt = False  # until a check has passed, the best weights are the starting ones
        self.patches, self.loss_function = patches, loss_function
        self._generator = torch.Generator(patches.device).manual_seed(seed)
        orientations = np.random.default_rng(seed).integers(ORIENTATIONS, size=ORIENTATION_CYCLE)
        self._orientations = to_device(orientations, patches.device)  # the next step's is first
        self._held_out = patches.held_out()

    def run(self, schedule: Schedule) -> Task[None]:
        """Train on from the best weights so far."""
        last = self._check(self.best)
        if not self.history:
            yield self._record(self.best, last)
        # The starting weights were not fitted to these data, so they never win.
        best = last if self.has_learnt else None
        step = self._new_step(schedule.batch)
        loop = TrainingLoop(step, schedule.budget, schedule.learning_rate, WARM_UP_STEPS, self._generator)
        between_checks = 1 / (CHECKS_IF_SHORT if schedule.budget.steps < SHORT_RUN_STEPS else CHECKS)
        earlier_seconds = self.seconds
        recoveries = 0
        done_at_check = 0.0
        while loop.done < 1:
            notice = loop.take_step()
            self.steps += 1
            self.seconds = earlier_seconds + loop.seconds
            if notice is not None:
                yield notice
            yield Progress("Training", loop.done)
            if loop.done < min(done_at_check + between_checks, 1) and loop.taken not in PREVIEW_STEPS:
                continue
            done_at_check = loop.done
            average = loop.step.average
            assert average is not None
            now = self._check(average)
            if now.has_diverged_from(last):
                recoveries += 1
                if recoveries > MAX_RECOVERIES or (loop.done == 1 and best is None):
                    raise InputError(
                        "The training loss runs away, which happens when the noise model does not fit the data. "
                        "Check the noise estimate, and any noise settings that you gave."
                    )
                yield Notice(
                    "The training loss ran away; going back to the best weights at a lower learning rate.", True
                )
                loop.go_on_with(self._new_step(schedule.batch))
                loop.learning_rate /= RECOVERY_DIVISOR
                continue
            if best is not None and now.contradicts(last):
                logger.debug("After %d steps the adjacent planes show a larger error than before.", self.steps)
            elif best is None or not now.is_worse_than(best):
                self.best = copy.deepcopy(average)
                self.has_learnt = True
                last = now
                if best is None or now.risk < best.risk:
                    best = now
            yield self._record(average, now)

    def _new_step(self, count: int) -> StepResult:
        """Return a step that trains a copy of the best weights, on so many patches."""
        model = copy.deepcopy(self.best).train().requires_grad_(True)
        model.low_precision = self.loss_function.divergence.allows_low_precision and has_bfloat16(self.patches.device)

        def compute_loss() -> Tensor:
            batch = self.patches.draw(count, self._generator)
            orientation = self._orientations[:1].clone()
            self._orientations.copy_(self._orientations.roll(-1))
            losses = self.loss_function(lambda *given: model(*given, orientation), batch, self._generator)
            weights = batch.counted * batch.noise.loss_weight(ring_mean(batch.y))
            return (losses.risk * weights).mean()

        return StepResult(model, compute_loss, average=copy.deepcopy(self.best))

    def _check(self, model: Model) -> Validation:
        return validate(model, self._held_out, self.loss_function.for_validation())

    def _record(self, model: Model, now: Validation) -> CurvePoint:
        estimated = estimated_rmse(model, self.patches) if self.loss_function.measures_error else None
        self.history.append(CurvePoint(self.steps, self.seconds, now.risk, estimated, now.true_rmse))
        return self.history[-1]
