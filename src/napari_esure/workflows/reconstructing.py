"""What the command `reconstruct` does with files: deconvolve them, or make images from their k-space.

Each image is solved by itself. A batch goes into a folder, and can go on after an interruption (`folder.py`).
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Task
from napari_esure.io.guard import Guard, Output
from napari_esure.io.reading import open_stack
from napari_esure.io.writing import check_format, save_stack
from napari_esure.reconstruction.choice import check_one_kind, choose_reconstruction
from napari_esure.reconstruction.job import Reconstruction
from napari_esure.reconstruction.planning import Plan
from napari_esure.settings import ReconstructionSettings, as_options, to_option_words
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.folder import Folder, is_batch, list_ignored_folders
from napari_esure.workflows.input_set import InputSet
from napari_esure.workflows.journal import hash_inputs, make_key
from napari_esure.workflows.recipe import PendingResult, Recipe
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

    def run(self, inputs: Sequence[Path], path: Path, save_psf: Path | None, overwrite: bool) -> Task[list[Path]]:
        """Reconstruct the inputs into `path`, which is a folder for a batch, and return the files of the results."""
        images = InputSet(inputs, self.read_options, ignored=list_ignored_folders(path, ApplyOptions()))
        if not is_batch(images, path, self.read_options):
            yield from images.announce()
            yield from self._reconstruct_file(images.open_first().stack, path, save_psf, overwrite)
            return [path]
        if save_psf is not None:
            raise InputError("A PSF is saved for one input; give a single file, and a single image in it.")
        return (yield from self._reconstruct_batch(images, path, overwrite))

    def _reconstruct_file(self, stack: Stack, path: Path, save_psf: Path | None, overwrite: bool) -> Task[None]:
        job = choose_reconstruction(stack, self.settings, **self.kernels)
        # All that may be refused comes before anything is written.
        guard = Guard(job.stack.inputs, overwrite)
        output = guard.claim(path)
        if save_psf is not None:
            psf_output = guard.claim(save_psf)
            psf = job.psf()
        pending = yield from self._prepare_job(job)
        check_format(path, pending.like, pending.dtype)

        if save_psf is not None:
            yield from save_stack(psf_output, psf)
        yield from pending.write(output)

    def _reconstruct_batch(self, images: InputSet, path: Path, overwrite: bool) -> Task[list[Path]]:
        kernel_files = [file for kernel in self.kernels.values() for file in kernel.files]
        folder = Folder(path, self.read_options, ApplyOptions(), Guard(overwrite=overwrite))
        yield from folder.list_inputs(images, others=kernel_files)
        recipe = Recipe(folder.path, self.read_options, folder.apply_options, self._make_batch_key())
        reconstruct = functools.partial(recipe.write_custom, self._prepare_stack)
        yield from folder.process_each(recipe, reconstruct, "Reconstructing")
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

    def _prepare_stack(self, stack: Stack) -> Task[PendingResult]:
        return self._prepare_job(choose_reconstruction(stack, self.settings, **self.kernels))

    def _prepare_job(self, job: Reconstruction) -> Task[PendingResult]:
        result = yield from job.prepare()

        def write(output: Output) -> Task[None]:
            yield from save_stack(output, result)
            self.plans += [solver.plan for solver in job.solvers]
            self.steps += sum(solver.steps for solver in job.solvers)

        return PendingResult(result, result.dtype, "reconstructed", write)
