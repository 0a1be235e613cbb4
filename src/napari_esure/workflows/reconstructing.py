"""What the command `reconstruct` does with files: deconvolve them, or make images from their k-space.

A batch goes into a folder, and can go on after an interruption (`folder.py`). Its images are deconvolved alike
(`shared_plans.py`).
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Task
from napari_esure.io.guard import Guard, Output
from napari_esure.io.reading import open_stack
from napari_esure.io.scratch import make_scratch_array
from napari_esure.io.writing import check_format, save_stack
from napari_esure.reconstruction.choice import check_one_kind, choose_reconstruction
from napari_esure.reconstruction.deconvolution.job import Deconvolution
from napari_esure.reconstruction.job import Reconstruction
from napari_esure.reconstruction.planning import Plan
from napari_esure.settings import ReconstructionSettings, as_options, to_option_name, to_option_words
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.deconvolution_report import write_deconvolution_report
from napari_esure.workflows.folder import Folder, is_batch, list_ignored_folders
from napari_esure.workflows.input_set import InputSet
from napari_esure.workflows.journal import hash_inputs, make_key
from napari_esure.workflows.recipe import PendingResult, Recipe
from napari_esure.workflows.shared_plans import SharedPlans
from napari_esure.workflows.sources import ReadOptions
from napari_esure.workflows.summary.table import BatchSummary


class ReconstructionRun:
    """One use of the command `reconstruct`.

    Parameters
    ----------
    read_options : ReadOptions
        How the inputs are read.
    settings : ReconstructionSettings
        What the user asked for.
    kernels : mapping
        The file that defines the measurement, if one was given. It serves all inputs. Its key is "psf" for a point
        spread function, "bead" for an image of a bead, or "mask" for the sampling mask of k-space.

    Attributes
    ----------
    plans : list of Plan
        How each channel so far was solved, such as with how many iterations.
    steps : int
        The training steps of all those channels together.
    table : BatchSummary or None
        For a batch that has ended, the warnings on each image.
    """

    def __init__(
        self, read_options: ReadOptions, settings: ReconstructionSettings, kernels: Mapping[str, Path]
    ) -> None:
        check_one_kind(settings, **kernels)
        self.read_options = read_options
        self.settings = settings
        self.kernels = {kind: open_stack(path) for kind, path in kernels.items()}
        self.plans: list[Plan] = []
        self.steps = 0
        self.table: BatchSummary | None = None

    def run(self, inputs: Sequence[Path], path: Path, extras: Mapping[str, Path], overwrite: bool) -> Task[list[Path]]:
        """Reconstruct the inputs into `path`, which is a folder for a batch, and return the files of the results.

        `extras` are further files that one deconvolution may write, under the keys "save_psf", "residual" and "report".
        """
        images = InputSet(inputs, self.read_options, ignored=list_ignored_folders(path, ApplyOptions()))
        if not is_batch(images, path, self.read_options):
            yield from images.announce()
            yield from self._reconstruct_file(images.open_first().stack, path, extras, overwrite)
            return [path]
        if extras:
            options = " and ".join(map(to_option_name, extras))
            raise InputError(
                f"Only for one input can {options} be saved; give a single file, and a single image in it."
            )
        return (yield from self._reconstruct_batch(images, path, overwrite))

    def _reconstruct_file(self, stack: Stack, path: Path, extras: Mapping[str, Path], overwrite: bool) -> Task[None]:
        job = choose_reconstruction(stack, self.settings, **self.kernels)
        # All that may be refused comes before anything is written.
        guard = Guard(job.stack.inputs, overwrite)
        output = guard.claim(path)
        extra_outputs = {name: guard.claim(extra) for name, extra in extras.items()}
        if extras and not isinstance(job, Deconvolution):
            raise InputError("k-space has no PSF to save, and no residual or report.")
        if isinstance(job, Deconvolution) and extras.keys() & {"residual", "report"}:
            job.keep_residual()
        pending = yield from self._prepare_job(job)
        check_format(path, pending.like, pending.dtype)
        if "residual" in extras:
            check_format(extras["residual"], pending.like, pending.dtype)

        if "save_psf" in extras:
            yield from save_stack(extra_outputs["save_psf"], job.psf())
        if not isinstance(job, Deconvolution) or job.residual is None:
            yield from pending.write(output)
            return
        # The report reads the result again, which the output's format may not allow.
        result = pending.like.derive(make_scratch_array(pending.like.shape, pending.dtype))
        yield from job.write(np.asarray(result.data))
        self._note_solvers(job)
        yield from save_stack(output, result)
        if "residual" in extras:
            yield from save_stack(extra_outputs["residual"], job.residual)
        if "report" in extras:
            write_deconvolution_report(extra_outputs["report"], job.stack, result, job.residual)

    def _reconstruct_batch(self, images: InputSet, path: Path, overwrite: bool) -> Task[list[Path]]:
        kernel_files = [file for kernel in self.kernels.values() for file in kernel.files]
        folder = Folder(path, self.read_options, ApplyOptions(), Guard(overwrite=overwrite))
        yield from folder.list_inputs(images, others=kernel_files)
        recipe = Recipe(folder.path, self.read_options, folder.apply_options, self._make_batch_key())
        addresses = [item.image.address for item in folder.items]
        shared = SharedPlans(images, addresses, self._make_deconvolution, recipe.journal.path / recipe.key, overwrite)
        prepare = functools.partial(self._prepare_in_batch, shared)
        reconstruct = functools.partial(recipe.write_custom, prepare)
        try:
            yield from folder.process_each(recipe, reconstruct, "Reconstructing")
        finally:  # the table lists the failures too
            self.table = folder.summary
        return folder.outputs

    def _make_batch_key(self) -> str:
        """Return the checksum that stands for this run's options in the folder's journal.

        The device is left out, so that an interrupted batch may go on with another one.
        """
        options = as_options(replace(self.settings, device="auto"))
        options += self.read_options.as_options()
        options += to_option_words({kind: hash_inputs(kernel.files) for kind, kernel in self.kernels.items()})
        return make_key({"command": "reconstruct", "options": options})

    def _make_deconvolution(self, stack: Stack) -> Deconvolution:
        job = choose_reconstruction(stack, self.settings, **self.kernels)
        assert isinstance(job, Deconvolution)
        return job

    def _prepare_in_batch(self, shared: SharedPlans, stack: Stack) -> Task[PendingResult]:
        job = choose_reconstruction(stack, self.settings, **self.kernels)
        if not isinstance(job, Deconvolution):
            return (yield from self._prepare_job(job))
        job.shared_plans = yield from shared.find(stack)
        pending = yield from self._prepare_job(job)
        shared.keep(stack, job.plans)
        return pending

    def _prepare_job(self, job: Reconstruction) -> Task[PendingResult]:
        result = yield from job.prepare()

        def write(output: Output) -> Task[None]:
            yield from save_stack(output, result)
            self._note_solvers(job)

        return PendingResult(result, result.dtype, "reconstructed", write)

    def _note_solvers(self, job: Reconstruction) -> None:
        self.plans += [solver.plan for solver in job.solvers]
        self.steps += sum(solver.steps for solver in job.solvers)
