"""What `reconstruct` does with files."""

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
from napari_esure.settings import ReconstructionSettings, as_options, option_words
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.folder import Folder
from napari_esure.workflows.journal import contents, key_of
from napari_esure.workflows.recipe import Pending, Recipe
from napari_esure.workflows.sources import ReadOptions


class ReconstructionRun:
    """`kernels` name the file of any of "psf", "bead" and "mask". Each input is solved by itself."""

    def __init__(self, reading: ReadOptions, settings: ReconstructionSettings, kernels: Mapping[str, Path]) -> None:
        check_one_kind(settings, **kernels)
        self.reading, self.settings = reading, settings
        self.kernels = {kind: open_stack(path) for kind, path in kernels.items()}
        self.plans: list[Plan] = []  # of each channel that was solved
        self.steps = 0

    def run(self, inputs: Sequence[Path], path: Path, save_psf: Path | None, overwrite: bool) -> Task[list[Path]]:
        files = [file.absolute() for file in self.reading.expand(inputs)]
        if not self.reading.is_batch(inputs):
            return (yield from self._one(files[0], path, save_psf, overwrite))
        if save_psf is not None:
            raise InputError("A PSF is saved for one input; give a single file.")
        shared = [file for kernel in self.kernels.values() for file in kernel.files]
        folder = Folder(path, self.reading, ApplyOptions(), Guard([*files, *shared], overwrite))
        yield from folder.list_inputs(files, others=shared)
        options = as_options(replace(self.settings, device="auto"))
        options += self.reading.options()
        options += option_words({kind: contents(kernel.files) for kind, kernel in self.kernels.items()})
        key = key_of({"command": "reconstruct", "options": options})
        making = functools.partial(Recipe(path, self.reading, folder.how, key).write_custom, self._prepare)
        yield from folder.complete(making, "Reconstructing")
        return folder.outputs

    def _one(self, file: Path, path: Path, save_psf: Path | None, overwrite: bool) -> Task[list[Path]]:
        job = choose_reconstruction(self.reading.open(file), self.settings, **self.kernels)
        guard = Guard(job.stack.inputs, overwrite)
        output, psf = guard.claim(path), save_psf and (guard.claim(save_psf), job.psf())
        pending = yield from self._pending(job)
        check_format(path, pending.like, pending.dtype)
        if psf:
            yield from save_stack(*psf)
        yield from pending.write(output)
        return [path]

    def _prepare(self, stack: Stack) -> Task[Pending]:
        return self._pending(choose_reconstruction(stack, self.settings, **self.kernels))

    def _pending(self, job: Reconstruction) -> Task[Pending]:
        result = yield from job.prepare()

        def write(output: Output) -> Task[None]:
            yield from save_stack(output, result)
            self.plans += [solver.plan for solver in job.solvers]
            self.steps += sum(solver.steps for solver in job.solvers)

        return Pending(result, result.dtype, "reconstructed", write)
