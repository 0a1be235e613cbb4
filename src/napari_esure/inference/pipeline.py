"""Restoring channels from end to end, by the same way on every device.

`predictor.py` divides a channel into parts, each of which is one tile (a rectangle, or box) of some planes. Once it is
read, a part is called a block. Parts are gathered into batches, and each batch goes through these stages:

1. Read the stored values, copy them to the device, and correct the detector's faults (`blocks.py`).
2. Attach the context, which is the means of neighbouring planes (`context.py`).
3. Run the network, and the refits that give back any amplitude that it has shrunk (`stages.py`).
4. Convert to the result's units and type (`output.py`), and copy that back.

Several batches are under way at once in worker threads, so reading, computing and writing overlap. Between the two
copies nothing waits for the device.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
import torch

from napari_esure.data.array_types import Array, Writable
from napari_esure.data.arrays import may_have_any
from napari_esure.data.boxes import box_shape, relative_box
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box
from napari_esure.events import T
from napari_esure.inference.blocks import read_stored
from napari_esure.inference.output import OutputBlock
from napari_esure.inference.predictor import Part, Predictor
from napari_esure.inference.stage_inputs import StageInputs
from napari_esure.networks.devices import is_out_of_memory
from napari_esure.networks.parallel import lock_device, parallel_map

MAX_RETRIES = 6  # after memory has run out; each halves the tiles' side, and this many reach the smallest tiles


@torch.inference_mode()
def restore_batch(parts: Sequence[Part]) -> list[OutputBlock]:
    """Restore parts that have the same `batch_key` with one call of the network, and leave them on the device."""
    if parts[0].reader is None:  # the strength is 0, or the channel has no noise
        return [_convert_without_denoising(part) for part in parts]
    blocks = []
    inputs = []
    for part in parts:
        assert part.reader is not None
        block, neighbours = part.reader.read(part.indices, part.window)
        blocks.append(block)
        inputs.append(part.predictor.to_inputs(block, neighbours, part.indices, part.window))
    plane_counts = [len(part.indices) for part in parts]

    with lock_device(parts[0].predictor.device):
        batch = StageInputs.join(inputs)
        # The network is skipped if no pixel holds a measurement. A GPU never skips it, since checking means waiting.
        has_measurements = any(may_have_any(~block.invalid) for block in blocks)
        output = parts[0].predictor.stages(*batch) if has_measurements else batch.y
        return [
            part.predictor.output_stage.convert_output(block, part_output, part.indices, part.window, part.box)
            for part, block, part_output in zip(parts, blocks, output.split(plane_counts), strict=True)
        ]


def gather_batches(items: Iterable[T], get_part: Callable[[T], Part]) -> Iterator[list[T]]:
    """Gather successive items that can share a batch, up to the size of a block, even across channels and files.

    `get_part` gives the part of a channel that an item stands for.
    """
    for _, alike in itertools.groupby(items, lambda item: get_part(item).batch_key):
        batch: list[T] = []
        pixels = 0
        for item in alike:
            part = get_part(item)
            if batch and pixels + part.pixels > part.predictor.size.pixels:
                yield batch
                batch = []
                pixels = 0
            batch.append(item)
            pixels += part.pixels
        yield batch


def restore(
    predictors: Sequence[Predictor], indices: Sequence[Index] | None = None, box: Box | None = None
) -> Generator[tuple[Part, OutputBlock] | None, None, None]:
    """Restore some channels, part by part.

    Parameters
    ----------
    predictors : sequence of Predictor
        One for each channel, all on the same device.
    indices : sequence of Index, optional
        The planes to restore. By default, all are.
    box : Box, optional
        The box of each plane to restore. By default it is the whole plane.

    Yields
    ------
    (Part, OutputBlock) or None
        Each part, with its pixels as NumPy arrays. None says that memory ran out, and that all the parts begin again
        with smaller blocks.
    """
    for retries in itertools.count():
        parts = (part for predictor in predictors for part in predictor.iterate_parts(indices, box))
        part_batches = gather_batches(parts, get_part=lambda part: part)
        jobs = (functools.partial(_restore_to_host, batch) for batch in part_batches)
        try:
            if predictors[0].analysis.context.axis is not None:
                # The first batch has to read and sum the distant planes of the context, and other workers would only
                # wait for that. So it runs alone, with all the cores.
                for first_job in itertools.islice(jobs, 1):
                    yield from first_job()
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
    """Restore a box of some planes, and return one array for each, laid out as in the stack."""
    channel = predictor.analysis.channel
    shape = (len(channel.samples), *box_shape(box))
    planes = {index: np.empty(shape, channel.result_dtype) for index in indices}
    for part, output in filter(None, restore([predictor], indices, box)):
        for index, samples in zip(part.indices, output.result, strict=True):
            planes[index][:, *relative_box(part.box, box)] = samples
    return [channel.lay_out(planes[index]) for index in indices]


def store(part: Part, planes: Array, target: Writable) -> None:
    """Write the planes of a part to their positions in an array of the stack's shape."""
    channel = part.predictor.analysis.channel
    for index, samples in zip(part.indices, planes, strict=True):
        target[channel.key(index, part.box)] = channel.lay_out(samples)


def _restore_to_host(parts: Sequence[Part]) -> list[tuple[Part, OutputBlock]]:
    """Restore a batch and copy it back from the device, or raise FloatingPointError if it is not finite."""
    results = [(part, output.copy_to_host()) for part, output in zip(parts, restore_batch(parts), strict=True)]
    for part, output in results:
        if not math.isfinite(output.largest):
            title = part.predictor.analysis.title
            raise FloatingPointError(f"{title} has values too far beyond its noise to be restored.")
    return results


def _convert_without_denoising(part: Part) -> OutputBlock:
    predictor = part.predictor
    stored = read_stored(predictor.analysis, part.indices, part.window, predictor.device)
    return predictor.output_stage.convert_input(stored, part.indices, part.window, part.box)
