"""The training loop, which owns the best weights so that stopping it loses nothing."""

import copy
import logging
import time
from contextlib import suppress

import torch

from napari_esure.errors import InputError
from napari_esure.events import CurvePoint, Notice, Progress, Work
from napari_esure.garbage import no_garbage_collection
from napari_esure.losses.batch import Randomness, ring_mean
from napari_esure.losses.pairings import Pairing
from napari_esure.networks.devices import has_bfloat16, precision
from napari_esure.networks.lanes import turn_on
from napari_esure.networks.model import ORIENTATIONS, Model
from napari_esure.networks.optimiser import Optimiser
from napari_esure.training.patches import SIDE, Patches
from napari_esure.training.schedule import Schedule
from napari_esure.training.validation import Check, check, estimated_rmse

logger = logging.getLogger(__name__)

# A check of the held-out pixels costs as much as a step or two, so short runs have fewer.
CHECKS = 8
CHECKS_IF_SHORT = 2
SHORT_RUN_STEPS = 120
PREVIEW_STEPS = (20, 160)  # after which there is a check in any case, so that a preview comes early

MAX_RECOVERIES = 3  # from a loss that diverges, before the run is given up
RECOVERY_DIVISOR = 3  # of the learning rate, at each recovery

WARM_UP_STEPS = 10  # over which the learning rate rises
DECAY_START = 1.05  # of the learning rate, which then falls in a line to 0.05 of it
AVERAGING = 8  # the weights are averaged over about the last eighth of the steps taken


class Trainer:
    def __init__(self, model: Model, patches: Patches, pairing: Pairing, seed: int) -> None:
        self.best = model.to(patches.device).eval().requires_grad_(False)
        self.history: list[CurvePoint] = []
        self.steps, self.seconds = 0, 0.0
        self.has_learnt = False  # until a check has passed, the best weights are the starting ones
        self.patches, self.pairing = patches, pairing
        self._random = Randomness(seed, patches.device)
        self._held_out = patches.held_out()

    def run(self, schedule: Schedule) -> Work[None]:
        """Train on from the best weights so far."""
        model, average, optimiser = self._restart(schedule.batch)
        last = self._check(average)
        if not self.history:
            yield self._record(average, last)
        # The starting weights were not fitted to these data, so they never win.
        best = last if self.has_learnt else None
        learning_rate = schedule.learning_rate
        between_checks = 1 / (CHECKS_IF_SHORT if schedule.budget.steps < SHORT_RUN_STEPS else CHECKS)
        earlier_seconds = self.seconds
        start = time.perf_counter()
        taken = 0
        recoveries = 0
        done = 0.0
        done_at_check = 0.0
        while done < 1:
            taken += 1
            self._step(model, optimiser, schedule.batch, learning_rate * min(taken / WARM_UP_STEPS, DECAY_START - done))
            _follow(average, model, min(AVERAGING / taken, 1))
            elapsed = time.perf_counter() - start
            self.steps += 1
            self.seconds = earlier_seconds + elapsed
            done = schedule.budget.fraction_used(taken, elapsed)
            yield Progress("Training", done)
            if done < min(done_at_check + between_checks, 1) and taken not in PREVIEW_STEPS:
                continue
            done_at_check = done
            now = self._check(average)
            if now.ran_away_from(last):
                recoveries += 1
                if recoveries > MAX_RECOVERIES or (done == 1 and best is None):
                    raise InputError(
                        "The training loss runs away, which happens when the noise model does not fit the data. "
                        "Check the noise estimate, and any noise settings that you gave."
                    )
                yield Notice(
                    "The training loss ran away; going back to the best weights at a lower learning rate.", True
                )
                model, average, optimiser = self._restart(schedule.batch)
                learning_rate /= RECOVERY_DIVISOR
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

    def _restart(self, batch: int) -> tuple[Model, Model, Optimiser]:
        model, device = copy.deepcopy(self.best).train().requires_grad_(True), self.patches.device
        # A finite difference or an exact derivative would drown in bfloat16's rounding.
        model.low_precision = self.pairing.divergence in ("added-noise", "none") and has_bfloat16(device)
        if device.type == "cuda" and model.network == "unet" and self.pairing.divergence == "added-noise":
            _capture(model, 2 * batch, device)
        return model, copy.deepcopy(self.best), Optimiser(model.body, [model.ends, model.fusion])

    def _step(self, model: Model, optimiser: Optimiser, count: int, learning_rate: float) -> None:
        batch = self.patches.draw(count, self._random.device)
        losses = self.pairing(model, batch, self._random, int(self._random.host.integers(ORIENTATIONS)))
        weights = batch.counted * batch.noise.loss_weight(ring_mean(batch.y))
        optimiser.step((losses.risk * weights).mean(), learning_rate)

    def _check(self, model: Model) -> Check:
        return check(model, self._held_out, self.pairing.for_checking())

    def _record(self, model: Model, now: Check) -> CurvePoint:
        estimated = estimated_rmse(model, self.patches) if self.pairing.measures_error else None
        self.history.append(CurvePoint(self.steps, self.seconds, now.risk, estimated, now.true_rmse))
        return self.history[-1]


def _capture(model: Model, count: int, device: torch.device) -> None:
    """Replay the hidden layers as a CUDA graph: steps this small are bound by launching kernels."""
    shape = count, model.ends.image.out_channels, SIDE // model.ends.fold, SIDE // model.ends.fold
    zeros = torch.zeros(shape, dtype=torch.bfloat16 if model.low_precision else torch.float32, device=device)
    sample = zeros.contiguous(memory_format=torch.channels_last).requires_grad_(True)
    if torch.__version__ < "2.14":  # it would capture on a stream of the first card that was used
        torch.cuda.graph.default_capture_stream = None
    # A capture that fails leaves the layers as they were, but stays on its stream. Freeing an older graph spoils one.
    own_stream = torch.cuda.stream(torch.cuda.current_stream(device))
    with (
        turn_on(device),
        suppress(RuntimeError),
        torch.cuda.device(device),
        own_stream,
        precision(device, model.low_precision),
        no_garbage_collection(),
    ):
        torch.cuda.make_graphed_callables(model.body, (sample,))


@torch.no_grad()
def _follow(average: Model, model: Model, share: float) -> None:
    for slow, fast in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        if slow.is_floating_point():
            slow.lerp_(fast, share)
