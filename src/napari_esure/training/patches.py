"""The training data: a bounded sample of the input, which is kept on the device, and the patches that are cut from it.

`read_training_planes` reads the sample just as planes are read for restoring. So it is in standard units, in which the
noise's standard deviation σ is 1 at the mean brightness. A plane of a stack may come with its context, which is a fixed
number of slots that each hold a mean of neighbouring planes. `Patches` then holds some pixels out for validation, and
draws random batches for training.

Here the sample is the subset of the data that is trained on, and a layer is one of the images that are kept for a
plane, not a layer of the network. An image has one component if grey, two if complex and three if RGB. A box is a
rectangle of a plane. An invalid pixel holds no measurement, and is inpainted, that is, filled in from those around it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import pad_planes, to_device
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Index
from napari_esure.data.context import SLOT_COUNT
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import find_invalid, inpaint
from napari_esure.errors import InputError
from napari_esure.events import Progress, Task
from napari_esure.inference.context import BlockReader
from napari_esure.losses.additive import SureLoss
from napari_esure.losses.batch import Batch
from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise

# The size of the sample.
MAX_SAMPLE_VALUES = 14_000_000  # pixels times components, over all channels; it bounds each layer at 56 MB
MAX_SAMPLE_VALUES_WITH_CONTEXT = 3_000_000  # fewer, since the context's means and counts then take another 170 MB
READ_PIXELS = 2**19  # about this many pixels of neighbouring planes are read at once, which bounds the memory
MAX_FLOAT16 = float(np.finfo(np.float16).max)  # the context is stored in half precision, and is clipped to this

# Drawing patches. The values are empirical.
PATCH_SIDE = 64  # pixels; a larger patch shows the network more around a pixel, but makes a step slower
# A patch's position is drawn up to this many pixels beyond the plane, and the patch is then moved back inside.
# Otherwise few patches would cover the plane's edges.
EDGE_OVERSHOOT = PATCH_SIDE // 4
CANDIDATES = 4  # positions that are tried for each patch, so detail is favoured by at most this factor
DETAIL_BIN_SIDE = 4  # pixels; detail is measured after binning by this, so that it shows through the noise
NEIGHBOUR_DROPOUT = 0.06  # the fraction of patches that lose their context, so that the model serves single planes too
MIN_PLANE_ODDS = 1e-6  # is added to each plane's count of training pixels, so that a draw works even if all are 0

# Holding patches out for validation. The values are empirical.
HELD_OUT_RIM = 8  # pixels; only a patch's middle is held out, and a rim of this width stays in training
HELD_OUT_FRACTION = 1 / 6  # of the patches; without their rims, that is under a tenth of the pixels
MAX_HELD_OUT_PATCHES = 32  # more make validation slower
MIN_REPRESENTATIVE_PATCHES = 16  # on which the error is estimated; fewer may all lie in a bright or a dim region

# The roles that a pixel can have.
IGNORED = 0  # it is invalid, a corrected outlier, or padding
TRAINING = 1
HELD_OUT = 2


class Layer(Enum):
    """An image that is kept for each plane. Every plane has an input, and the other layers are optional."""

    INPUT = auto()  # the noisy plane
    TARGET = auto()  # the loss's target, if there is a second exposure; otherwise the input is the target
    REFERENCE = auto()  # the clean plane, if the user gave one to report the true error
    NOISE_MAP = auto()  # the factor by which σ varies over the plane, if it does so in any channel


@dataclass(frozen=True)
class TrainingPlane:
    """A plane of the sample, or a part of one, which is at least as large as a patch.

    Attributes
    ----------
    channel_index : int
        The index of its channel among those that are trained on.
    layers : tuple of Layer
        What lies along the first axis of `values`.
    values : tensor of (layer, component, y, x)
        The images.
    roles : array of (y, x)
        `IGNORED`, `TRAINING` or `HELD_OUT` for each pixel.
    context : float16 tensor of (slot, component + 1, y, x), or None
        Each slot's mean less the input, which is small enough for half precision, and then its number of planes.
    """

    channel_index: int
    layers: tuple[Layer, ...]
    values: Tensor
    roles: Array
    context: Tensor | None


class UnreadableStackError(InputError):
    """An error in reading training data. It holds the `stack` at fault, so that a run on many files can skip it."""

    def __init__(self, message: str, stack: Stack) -> None:
        super().__init__(message)
        self.stack = stack


def read_training_planes(
    analyses: Sequence[ChannelAnalysis],
    references: Sequence[Stack | None],
    loss_function: SureLoss,
    device: torch.device,
) -> Task[list[TrainingPlane]]:
    """Read a sample of some channels onto the device, with equally many pixels allowed for each.

    This is a generator, which yields its progress and returns the planes.

    Parameters
    ----------
    analyses : sequence of ChannelAnalysis
        The channels, with their noise, and the corrections that remove faults of the detector as planes are read.
    references : sequence of Stack or None
        For each channel, the clean stack if there is one.
    loss_function : SureLoss
        The loss, which says how a target is made from a second exposure.
    device : torch.device
        Where the sample is kept.
    """
    has_context = any(analysis.context.axis is not None for analysis in analyses)
    has_noise_map = any(analysis.noise_map is not None for analysis in analyses)
    max_values = MAX_SAMPLE_VALUES_WITH_CONTEXT if has_context else MAX_SAMPLE_VALUES
    allowed_pixels = max_values / len(analyses) / analyses[0].channel.encoding.components

    planes: list[TrainingPlane] = []
    for channel_index, (analysis, reference) in enumerate(zip(analyses, references, strict=True)):
        pixels = 0
        reader = BlockReader(analysis, BatchNoise.from_models([analysis.noise]).to(device), READ_PIXELS)
        for indices, box in analysis.context.sample_parts(analysis.channel, allowed_pixels):
            yield Progress("Reading training data", (channel_index + min(pixels / allowed_pixels, 1)) / len(analyses))
            try:
                part = _read(channel_index, analysis, reader, reference, loss_function, indices, box, has_noise_map)
            except InputError as error:
                raise UnreadableStackError(str(error), analysis.channel.stack) from error
            if any((plane.roles != IGNORED).any() for plane in part):
                planes += part
                pixels += sum(plane.roles.size for plane in part)
            if pixels >= allowed_pixels:
                break
    return planes


def _read(
    channel_index: int,
    analysis: ChannelAnalysis,
    reader: BlockReader,
    reference: Stack | None,
    loss_function: SureLoss,
    indices: Sequence[Index],
    box: Box,
    with_noise_map: bool,
) -> list[TrainingPlane]:
    """Read a box of some planes as restoring does, and add the layers that only training needs."""
    block, neighbours = reader.read(indices, box)
    y = block.standard
    invalid = block.invalid[:, 0]
    layers = {Layer.INPUT: y}
    if analysis.second_exposure is not None:
        second = np.stack([analysis.second_exposure.read(index, box) for index in indices])
        invalid = invalid | to_device(find_invalid(second), y.device)
        weight = loss_function.choose_target(analysis.second_exposure).weight
        layers[Layer.TARGET] = weight * y + (1 - weight) * to_device(analysis.to_standard(second), y.device)
    if reference is not None:
        clean_values = analysis.channel.in_stack(reference).inspect_planes(indices, box).values
        clean = to_device(analysis.to_standard(clean_values), y.device)
        layers[Layer.REFERENCE] = clean.where(clean.isfinite(), y)
    if len(layers) > 1:  # the input alone is inpainted already
        layers = {layer: inpaint(images, invalid) for layer, images in layers.items()}
    if with_noise_map:
        scale = 1 if analysis.noise_map is None else to_device(analysis.noise_map.crop_planes(indices, box), y.device)
        layers[Layer.NOISE_MAP] = torch.ones_like(y) * scale

    is_outlier = (block.removed != 0).any(1)  # hot pixels and the like, whose values were replaced
    is_ignored = (invalid | is_outlier).cpu().numpy()
    roles = np.where(is_ignored, np.uint8(IGNORED), np.uint8(TRAINING))
    height, width = box_shape(box)
    extra_rows = max(PATCH_SIDE - height, 0)
    extra_columns = max(PATCH_SIDE - width, 0)
    roles = pad_planes(roles, (0, extra_rows), (0, extra_columns))  # with zeros, so the padding is IGNORED

    contexts: Sequence[Tensor | None] = [None] * len(indices)
    if neighbours is not None:
        differences = (neighbours.planes - layers[Layer.INPUT][:, None]).clamp(-MAX_FLOAT16, MAX_FLOAT16)
        contexts = _extend(torch.cat([differences, neighbours.counts], 2), extra_rows, extra_columns).half().unbind()
    values = _extend(torch.stack(list(layers.values()), 1), extra_rows, extra_columns)
    return [
        TrainingPlane(channel_index, tuple(layers), plane_values, plane_roles, context)
        for plane_values, plane_roles, context in zip(values, roles, contexts, strict=True)
    ]


def _extend(planes: Tensor, rows: int, columns: int) -> Tensor:
    """Add rows and columns to planes that are smaller than a patch, by repeating the last ones."""
    if not rows and not columns:
        return planes
    return functional.pad(planes, (0, columns, 0, rows, 0, 0), mode="replicate")


class Patches:
    """The source of batches for training and for validation.

    Planes of any mix of sizes lie end to end in one tensor, so that cutting a batch is one lookup on the device. In the
    methods, a tensor called `planes` holds the index of each patch's plane, and not pixels.

    Parameters
    ----------
    planes : sequence of TrainingPlane
        The sample, from `read_training_planes`. Some of its pixels are marked as held out, in place.
    analyses : sequence of ChannelAnalysis
        The channels that it was read from.
    loss_function : SureLoss
        The loss that it was read for.
    device : torch.device
        Where the batches are wanted.

    Attributes
    ----------
    pixels : int
        The number of pixels that are trained on or held out.
    """

    def __init__(
        self,
        planes: Sequence[TrainingPlane],
        analyses: Sequence[ChannelAnalysis],
        loss_function: SureLoss,
        device: torch.device,
    ) -> None:
        def to_tensor(values: object, dtype: torch.dtype) -> Tensor:
            return torch.as_tensor(np.asarray(values)).to(device, dtype)

        self.device = device
        self.analyses = analyses
        self.pixels = sum(int((plane.roles != IGNORED).sum()) for plane in planes)

        # The fixed patches, as rows of (plane, top, left). A batch cannot be empty, so a set that has no patch is given
        # the top left one of the first plane.
        positions = _shuffle_patch_grid(planes)
        count = min(math.ceil(len(positions) * HELD_OUT_FRACTION), MAX_HELD_OUT_PATCHES)
        for plane_index, top, left in positions[:count]:
            middle = _get_middle(planes[plane_index].roles, top, left)
            middle[middle == TRAINING] = HELD_OUT
        stand_in = [(0, 0, 0)]
        self._held_out = to_tensor(positions[:count] or stand_in, torch.long)
        self._trained_on = to_tensor(positions[count : 2 * count] or stand_in, torch.long)
        self._representative = to_tensor(positions[: max(count, MIN_REPRESENTATIVE_PATCHES)] or stand_in, torch.long)

        # For each pixel.
        self._values = torch.cat([plane.values.flatten(2) for plane in planes], 2).to(device)  # layer, component, pixel
        self._layers = planes[0].layers
        self._roles = to_tensor(np.concatenate([plane.roles.ravel() for plane in planes]), torch.uint8)
        self._context = None
        if any(plane.context is not None for plane in planes):
            self._context = _join_contexts(planes).to(device)

        # For each plane.
        self._shapes = to_tensor([plane.roles.shape for plane in planes], torch.long)
        sizes = self._shapes.prod(1)
        self._first_pixels = sizes.cumsum(0) - sizes
        self._odds = to_tensor([(plane.roles == TRAINING).sum() + MIN_PLANE_ODDS for plane in planes], torch.float32)
        self._channel_indices = to_tensor([plane.channel_index for plane in planes], torch.long)

        # For each channel.
        self._noise = BatchNoise.from_models([analysis.noise for analysis in analyses]).to(device)
        self._units = to_tensor([analysis.units for analysis in analyses], torch.float32)
        ratios = [loss_function.choose_target(analysis.second_exposure).covariance_ratio for analysis in analyses]
        self._covariance_ratios = to_tensor(ratios, torch.float32)[:, None, None, None]

        self._offsets = torch.arange(PATCH_SIDE, device=device)  # of a patch's rows or columns from its corner

    def draw(self, count: int, generator: torch.Generator) -> Batch:
        """Return a batch of `count` random patches for a training step.

        Flat patches teach little, so each patch is chosen among a few candidates, with odds in proportion to their
        detail. The candidates share a plane, so that a bright channel or file does not crowd out a dim one. There is
        just one candidate for noise under which roughness says nothing of the specimen (`shows_detail` is false).
        """
        planes = torch.multinomial(self._odds, count, replacement=True, generator=generator)
        candidates = CANDIDATES if self._noise.shows_detail else 1
        # Each candidate gets four numbers: two for its corner, one for the choice, and one for dropping the context.
        uniform = torch.rand((count, candidates, 4), generator=generator, dtype=torch.float32, device=self.device)
        for_corners = uniform[..., :2]
        for_choice = uniform[..., 2]

        last_corners = self._shapes[planes, None] - PATCH_SIDE
        corners = for_corners * (last_corners + 1 + 2 * EDGE_OVERSHOOT) - EDGE_OVERSHOOT
        corners = corners.long().clamp(min=0).minimum(last_corners)
        batch = self._cut(planes, self._choose_corners(planes, corners, for_choice), TRAINING)
        if batch.neighbours is None:
            return batch
        for_dropout = uniform[:, :1, 3, None, None, None]
        counts = batch.neighbours.counts * (for_dropout > NEIGHBOUR_DROPOUT)
        return replace(batch, neighbours=batch.neighbours._replace(counts=counts))

    def cut_held_out(self) -> Batch:
        """Return the patches for validation. Only their middles count, which no training step's loss includes."""
        return self._cut_fixed(self._held_out, HELD_OUT)

    def cut_trained_on(self) -> Batch:
        """Return as many other patches, to compare with the held-out ones. Of these too, only the middles count."""
        batch = self._cut_fixed(self._trained_on, TRAINING)
        is_middle = (self._offsets >= HELD_OUT_RIM) & (self._offsets < PATCH_SIDE - HELD_OUT_RIM)
        return replace(batch, loss_mask=batch.loss_mask * (is_middle[:, None] & is_middle))

    def cut_representative(self) -> Batch:
        """Return patches on which to estimate the error: the held-out ones, and others too if those are few.

        Both their held-out and their training pixels count.
        """
        batch = self._cut_fixed(self._representative, TRAINING)
        held_out = self._cut_fixed(self._representative, HELD_OUT)
        return replace(batch, loss_mask=batch.loss_mask + held_out.loss_mask)

    def _choose_corners(self, planes: Tensor, corners: Tensor, uniform: Tensor) -> Tensor:
        """Return one corner from each row of candidates, with odds in proportion to the patches' detail."""
        count, candidates = uniform.shape
        if candidates == 1:
            return corners[:, 0]
        detail = self._measure_detail(planes[:, None].expand(-1, candidates).flatten(), corners.flatten(0, 1))
        # -log(uniform) is an exponential draw. If each weight is divided by such a draw, its chance of giving the
        # largest quotient is in proportion to that weight.
        winners = (detail.view(count, candidates) / -uniform.log()).argmax(1)
        return corners[torch.arange(count, device=self.device), winners]

    def _measure_detail(self, planes: Tensor, corners: Tensor) -> Tensor:
        """Return the RMS gradient of each binned patch, in σ, times the fraction of its pixels that are trained on."""
        pixels = self._locate_pixels(planes, corners)
        inputs = self._values[self._layers.index(Layer.INPUT)]
        binned = functional.avg_pool2d(inputs[:, pixels].transpose(0, 1).contiguous(), DETAIL_BIN_SIDE)
        binned = self._noise.select(self._channel_indices[planes]).stabilise(binned)
        energy = binned.diff(dim=2).square().mean((1, 2, 3)) + binned.diff(dim=3).square().mean((1, 2, 3))
        is_trained_on = self._roles[pixels[:, ::DETAIL_BIN_SIDE, ::DETAIL_BIN_SIDE]] == TRAINING
        return energy.sqrt() * is_trained_on.float().mean((1, 2))

    def _locate_pixels(self, planes: Tensor, corners: Tensor) -> Tensor:
        """Return the indices, as (patch, y, x), of the pixels of the patches that have these top left corners."""
        rows = corners[:, :1] + self._offsets
        columns = corners[:, 1:] + self._offsets
        within_plane = rows[:, :, None] * self._shapes[planes, 1, None, None] + columns[:, None]
        return self._first_pixels[planes, None, None] + within_plane

    def _cut_fixed(self, positions: Tensor, role: int) -> Batch:
        return self._cut(planes=positions[:, 0], corners=positions[:, 1:], role=role)

    def _cut(self, planes: Tensor, corners: Tensor, role: int) -> Batch:
        """Return the patches at these top left corners of these planes. The pixels of one role count in the loss."""
        pixels = self._locate_pixels(planes, corners)
        values = self._values[:, :, pixels].transpose(1, 2).contiguous()  # layer, patch, component, y, x
        layers = dict(zip(self._layers, values, strict=True))
        y = layers[Layer.INPUT]

        neighbours = None
        if self._context is not None:
            context = self._context[pixels].permute(0, 3, 4, 1, 2)  # patch, slot, component + 1, y, x
            context = context.to(torch.float32, memory_format=torch.contiguous_format)
            neighbours = Neighbours(planes=y[:, None] + context[:, :, :-1], counts=context[:, :, -1:])

        channels = self._channel_indices[planes]
        noise = self._noise.select(channels)
        if Layer.NOISE_MAP in layers:
            noise = noise.with_map(layers[Layer.NOISE_MAP])
        return Batch(
            y=y,
            target=layers.get(Layer.TARGET, y),
            reference=layers.get(Layer.REFERENCE),
            loss_mask=(self._roles[pixels] == role)[:, None].float(),
            noise=noise,
            covariance_ratio=self._covariance_ratios[channels],
            unit=self._units[channels],
            neighbours=neighbours,
            has_second_exposure=Layer.TARGET in layers,
        )


def _shuffle_patch_grid(planes: Sequence[TrainingPlane]) -> list[tuple[int, int, int]]:
    """Return (plane, top, left) for a grid of patches with usable middles, in a fixed random order."""
    positions = []
    for plane_index, plane in enumerate(planes):
        height, width = plane.roles.shape
        for top in range(0, height - PATCH_SIDE + 1, PATCH_SIDE):
            for left in range(0, width - PATCH_SIDE + 1, PATCH_SIDE):
                if (_get_middle(plane.roles, top, left) != IGNORED).any():
                    positions.append((plane_index, top, left))
    order = np.random.default_rng(seed=0).permutation(len(positions))
    return [positions[index] for index in order]


def _get_middle(plane: Array, top: int, left: int) -> Array:
    """Return a view of a patch without its rim."""
    patch = plane[top : top + PATCH_SIDE, left : left + PATCH_SIDE]
    return patch[HELD_OUT_RIM:-HELD_OUT_RIM, HELD_OUT_RIM:-HELD_OUT_RIM]


def _join_contexts(planes: Sequence[TrainingPlane]) -> Tensor:
    """Return the planes' contexts end to end, as (pixel, slot, component + 1). A plane without one gets counts of 0."""
    sizes = [plane.roles.size for plane in planes]
    components = planes[0].values.shape[1]
    contexts = planes[0].values.new_zeros((sum(sizes), SLOT_COUNT, components + 1), dtype=torch.float16)
    for plane, pixels in zip(planes, contexts.split(sizes), strict=True):
        if plane.context is not None:
            pixels.copy_(plane.context.flatten(2).permute(2, 0, 1))
    return contexts
