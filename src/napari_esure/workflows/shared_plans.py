"""Give the images of a batch the same iterations and smoothing, so that their deconvolutions can be compared.

Images are of one *kind* if they have the same optics, voxel size and number of channels. Each kind has a plan for each
channel, which is chosen on one of its images. The plans are kept in the output folder's journal, for any later run.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from napari_esure.data.channel import separate_channels
from napari_esure.data.optics import get_optics, get_stated_scale
from napari_esure.data.stack import Stack
from napari_esure.events import Progress, Task, hold_back_notices
from napari_esure.io.guard import Guard
from napari_esure.reconstruction.deconvolution.job import Deconvolution
from napari_esure.reconstruction.deconvolution.sample import measure_contrast
from napari_esure.reconstruction.planning import EarlyStoppingPlan, Plan
from napari_esure.workflows.input_set import InputSet
from napari_esure.workflows.journal import make_key
from napari_esure.workflows.sources import Address

MAX_CANDIDATES = 16  # images, spread over the batch, whose contrast is measured
# The image at this quantile of their contrast is planned on. An empty field would stop the solver at once, and the
# brightest of many may be debris.
PLANNED_QUANTILE = 0.75
SIGNIFICANT_DIGITS = 3  # of a voxel size; files from one microscope may differ in the later ones


class SharedPlans:
    """The plans of one batch.

    Parameters
    ----------
    images, addresses
        The batch's inputs, and where each of its images is.
    make_job : callable
        It gives the deconvolution of an image, with the batch's settings.
    prefix : Path
        The beginning of the path of each file in which plans are kept. It stands for those settings.
    overwrite : bool
        Whether plans from an earlier run are chosen anew.
    """

    def __init__(
        self,
        images: InputSet,
        addresses: Sequence[Address],
        make_job: Callable[[Stack], Deconvolution],
        prefix: Path,
        overwrite: bool,
    ) -> None:
        self._images = images
        self._addresses = addresses
        self._make_job = make_job
        self._prefix = prefix
        self._overwrite = overwrite
        self._plans: dict[str, dict[int, Plan]] = {}

    def find(self, stack: Stack) -> Task[dict[int, Plan]]:
        """Return the plan of each channel of an image. A channel that has none yet is left out."""
        kind = _identify_kind(stack)
        if kind not in self._plans:
            self._plans[kind] = self._load(kind)
            if not self._plans[kind] and len(self._addresses) > 1:
                self._plans[kind] = yield from self._choose(kind)
        return dict(self._plans[kind])

    def keep(self, stack: Stack, plans: dict[int, Plan]) -> None:
        """Keep the plans that an image was given, for all later ones of its kind."""
        kind = _identify_kind(stack)
        self._plans[kind] = plans | self._plans[kind]
        entries = [
            {"channel": channel, "stops_early": isinstance(plan, EarlyStoppingPlan), "plan": asdict(plan)}
            for channel, plan in self._plans[kind].items()
        ]
        Guard(overwrite=True).claim(self._locate(kind)).write_bytes(json.dumps(entries).encode())

    def _locate(self, kind: str) -> Path:
        return self._prefix.with_name(make_key({"batch": self._prefix.name, "kind": kind}) + ".plans")

    def _load(self, kind: str) -> dict[int, Plan]:
        plans: dict[int, Plan] = {}
        if self._overwrite:
            return plans
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged, so not chosen yet
            for entry in json.loads(self._locate(kind).read_bytes()):
                plan_class = EarlyStoppingPlan if entry["stops_early"] else Plan
                fields = entry["plan"] | {"strengths": tuple(entry["plan"]["strengths"])}
                plans[entry["channel"]] = plan_class(**fields)
        return plans

    def _choose(self, kind: str) -> Task[dict[int, Plan]]:
        """Return the plans of an image of this kind that has much contrast, or none if no such image can be solved."""
        count = min(MAX_CANDIDATES, len(self._addresses))
        contrasts = {}
        for number in np.linspace(0, len(self._addresses) - 1, count).round().astype(int).tolist():
            yield Progress("Comparing the images", number / len(self._addresses))
            with contextlib.suppress(Exception):  # a bad image is named among the failures in its turn
                stack = self._images.open(self._addresses[number]).stack
                if _identify_kind(stack) == kind:
                    contrasts[number] = sum(map(measure_contrast, separate_channels(stack)))
        ranking = sorted(contrasts, key=contrasts.__getitem__)
        with contextlib.suppress(Exception):
            chosen = ranking[int(PLANNED_QUANTILE * len(ranking))]
            job = self._make_job(self._images.open(self._addresses[chosen]).stack)
            yield from hold_back_notices(job.prepare(), [])
            return job.plans
        return {}


def _identify_kind(stack: Stack) -> str:
    steps = {axis: f"{step:.{SIGNIFICANT_DIGITS}g}" for axis, step in get_stated_scale(stack).items() if axis in "ZYX"}
    optics = [str(each) for each in get_optics(stack)]
    return json.dumps([optics, steps, stack.size("S"), stack.size("Z") > 1], sort_keys=True)
