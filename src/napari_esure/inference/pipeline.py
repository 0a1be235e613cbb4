"""The way of the pixels, which is the same on every device:

    read a block → copy it to the device as stored → correct → window means → network → refits → copy back → write

Several batches are under way at once, so reading, computing and writing overlap. Between the two copies nothing waits
for the device.
"""

import functools
import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from napari_esure.data.array_types import Array, Writable
from napari_esure.data.arrays import may_have
from napari_esure.data.boxes import box_shape, relative_box
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box
from napari_esure.inference.blocks import crop_noise, read_stored
from napari_esure.inference.output import OutputBlock
from napari_esure.inference.predictor import Part, Predictor
from napari_esure.networks.devices import is_out_of_memory
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.parallel import lock_device, parallel_map
from napari_esure.noise.batch import BatchNoise

MAX_RETRIES = 6  # with smaller blocks, after memory has run out; they reach the smallest from any size


@torch.inference_mode()
def restore_batch(parts: Sequence[Part]) -> list[OutputBlock]:
    """Restore parts of one kind with one call of the stages. What it returns is still on the device."""
    if parts[0].reader is None:
        return [_deliver_input(part) for part in parts]
    read = [part.reader.read(part.indices, part.window) for part in parts if part.reader]
    blocks = [block for block, _ in read]
    contexts = [neighbours for _, neighbours in read if neighbours is not None]
    counts = [len(part.indices) for part in parts]
    noises = [crop_noise(part.predictor.analysis, part.predictor.noise, part.window) for part in parts]

    with lock_device(parts[0].predictor.device):
        output = _join([block.standard for block in blocks])
        if may_have(~_join([block.invalid for block in blocks])):
            neighbours = Neighbours(*map(_join, zip(*contexts, strict=True))) if contexts else None
            flux = _join([block.flux for block in blocks])
            output = parts[0].predictor.stages(output, BatchNoise.join(noises, counts), neighbours, flux)
        return [
            part.predictor.output_stage.convert_output(block, own, part.indices, part.window, part.box)
            for part, block, own in zip(parts, blocks, output.split(counts), strict=True)
        ]


def in_batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    """Gather successive parts of one kind, be they of other tiles, channels or files, up to the size of a block."""
    for _, alike in itertools.groupby(parts, lambda part: part.kind):
        batch: list[Part] = []
        pixels = 0
        for part in alike:
            if batch and pixels + part.pixels > part.predictor.size.pixels:
                yield batch
                batch = []
                pixels = 0
            batch.append(part)
            pixels += part.pixels
        yield batch


def restore(
    predictors: Sequence[Predictor], indices: Sequence[Index] | None = None, box: Box | None = None
) -> Generator[tuple[Part, OutputBlock] | None, None, None]:
    """Yield each part of some channels with its pixels, by default for all their planes.

    If memory runs out, it yields None and begins again with smaller blocks.
    """
    for retries in itertools.count():
        parts = (part for predictor in predictors for part in predictor.parts(indices, box))
        jobs = (functools.partial(_restore_to_host, batch) for batch in in_batches(parts))
        try:
            if predictors[0].analysis.context.axis is not None:
                # The first batch sums the far planes, for which other lanes would only wait. So it gets all the cores.
                for first in itertools.islice(jobs, 1):
                    yield from first()
            with closing(parallel_map(jobs, predictors[0].device)) as batches:
                for batch in batches:
                    yield from batch
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or retries == MAX_RETRIES:
                raise
        for predictor in predictors:
            predictor.shrink()
        yield None


def restore_planes(predictor: Predictor, indices: Sequence[Index], box: Box) -> list[Array]:
    """Return a box of some planes of the result, each laid out as in the stack."""
    channel = predictor.analysis.channel
    shape = len(channel.samples), *box_shape(box)
    planes = {index: np.empty(shape, channel.result_dtype) for index in indices}
    for part, delivered in filter(None, restore([predictor], indices, box)):
        for index, samples in zip(part.indices, delivered.result, strict=True):
            planes[index][:, *relative_box(part.box, box)] = samples
    return [channel.lay_out(planes[index]) for index in indices]


def store(part: Part, planes: Array, target: Writable) -> None:
    """Write the planes of a part to their places in an array of the stack's shape."""
    channel = part.predictor.analysis.channel
    for index, samples in zip(part.indices, planes, strict=True):
        target[channel.key(index, part.box)] = channel.lay_out(samples)


def _restore_to_host(parts: Sequence[Part]) -> list[tuple[Part, OutputBlock]]:
    results = [(part, delivered.copy_to_host()) for part, delivered in zip(parts, restore_batch(parts), strict=True)]
    for part, delivered in results:
        if not math.isfinite(delivered.largest):
            title = part.predictor.analysis.title
            raise FloatingPointError(f"{title} has values too far beyond its noise to be restored.")
    return results


def _deliver_input(part: Part) -> OutputBlock:
    predictor = part.predictor
    stored = read_stored(predictor.analysis, part.indices, part.window, predictor.device)
    return predictor.output_stage.convert_input(stored, part.indices, part.window, part.box)


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
