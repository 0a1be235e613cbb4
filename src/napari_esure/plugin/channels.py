"""Channels as layers of their own, which napari blends into a composite; and those layers as one stack again."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from napari.layers import Image
from napari.utils.colormaps import AVAILABLE_COLORMAPS, ensure_colormap

from napari_esure.data.acquisition import acquisition_of, with_acquisition, with_joined_acquisition
from napari_esure.data.array_types import Key
from napari_esure.data.display import is_composite, shown_colours
from napari_esure.data.lazy import stack_lazily, transpose_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import colours_of, from_bytes, with_colours
from napari_esure.io.common import ANONYMOUS_NAME, with_anonymous_name
from napari_esure.plugin.layers import LayerData, Member, Snapshot, as_layers, contrast_of, member_of

NAMED = "gray", "red", "green", "blue", "cyan", "magenta", "yellow"  # napari's ramps from black


@dataclass(frozen=True)
class Composite(Snapshot):
    """Several layers, as the channels of one image. Its data and state are the first one's."""

    channels: tuple[Snapshot, ...] = ()

    @classmethod
    def of_all(cls, parts: Sequence[Snapshot]) -> Snapshot:
        return cls(parts[0].data, parts[0].state, parts[0].path, tuple(parts)) if len(parts) > 1 else parts[0]

    @property
    def parts(self) -> tuple[Snapshot, ...]:
        return self.channels

    @property
    def name(self) -> str:
        return self.member.whole.name if self.member else " + ".join(part.name for part in self.parts)

    @property
    def edits(self) -> str | None:
        each = [json.loads(part.edits or "[{}]")[0] for part in self.parts]
        return json.dumps(each) if any(each) else None

    @property
    def _place(self) -> int:
        """Of C, among the axes."""
        return self.member.whole.axes.index("C") if self.member else 0

    def stack(self, axes: str | None = None) -> Stack:
        stacks = [part.stack(axes) for part in self.parts]
        first, count, place = stacks[0], len(stacks), self._place
        if first.guessed:  # a short axis is not the channels, now that those are known
            first = replace(
                first, axes=first.axes.replace("C", next(a for a in "ZTQ" if a == "Q" or a not in first.axes))
            )
        if "C" in first.axes or any(stack.shape != first.shape for stack in stacks):
            raise InputError(f"{self.name} are not the channels of one image: they must have one shape, without C.")
        dtype = np.result_type(*(stack.dtype for stack in stacks))
        data = stack_lazily((count,), first.shape, dtype, lambda number, key: stacks[number].read(key))
        names = [_name_channel(stack) for stack in stacks]
        if len(set(names)) < count:  # as when a result stands beside its original
            names = [stack.name for stack in stacks]
        inputs = tuple(path for stack in stacks for path in stack.inputs)
        whole = replace(first, data=data, axes=f"C{first.axes}", channels=tuple(names), derived_from=inputs)
        whole = replace(whole, name=self.name)
        if any(ANONYMOUS_NAME in stack.extras for stack in stacks):
            whole = with_anonymous_name(whole, " + ".join(dict.fromkeys(stack.name for stack in stacks)))
        whole = with_colours(whole, (colour_of(part.state["colormap"]) for part in self.parts))
        whole = transpose_lazily(whole, [*range(1, place + 1), 0, *range(place + 1, len(whole.shape))])
        if not self.member and len(first.extras.get("optics", ())) == count:
            return whole  # another reader split one file, whose acquisition the first layer holds in full
        return with_joined_acquisition(whole, stacks, "C", [count])

    def split(self, result: Stack) -> list[tuple[Stack, Member | None]]:
        return _split(result)

    def key_in_stack(self, key: Sequence[slice], number: int = 0) -> tuple[slice, ...]:
        return (*key[: self._place], slice(number, number + 1), *key[self._place :])

    def frames(self, pixels: Any, origin: Sequence[int]) -> dict[int, tuple[Any, tuple[int, ...]]]:
        place = self._place
        rest = (*origin[:place], *origin[place + 1 :])
        return {number: (each, rest) for number, each in enumerate(np.moveaxis(pixels, place, 0), origin[place])}


def _name_channel(stack: Stack) -> str:
    """Name a layer's channel. "GFP denoised" is still GFP, but a layer that was renamed gives its own name."""
    for name in stack.channels:
        if stack.name.startswith(name) or ANONYMOUS_NAME in stack.extras:
            return name
    return stack.name


def colour_of(colormap: Any) -> str:
    return from_bytes(np.round(255 * ensure_colormap(colormap).colors[-1, :3]))


def opened(stack: Stack) -> list[LayerData]:
    """The layers for a file or a sample. Each channel has its name, its colour and its own contrast."""
    named, layers = {colour_of(AVAILABLE_COLORMAPS[name]): name for name in NAMED}, []
    if not is_composite(stack):
        layers = as_layers(stack)
        if stack.size("C") == stack.size("S") == 1 and (own := colours_of(stack)[0]):
            layers[-1][1]["colormap"] = named.get(own, own)
        return layers
    for (channel, member), colour in zip(_split(stack), shown_colours(stack), strict=True):
        ((data, look, kind),) = as_layers(channel, member=member)
        look |= {"colormap": named.get(colour, colour), "blending": "additive", "contrast_limits": contrast_of(data)}
        layers.append((data, look, kind))
    return layers


def _split(whole: Stack) -> list[tuple[Stack, Member | None]]:
    place = whole.axes.index("C")

    def channel(number: int) -> Stack:
        def read(key: Key) -> Any:
            return whole.read((*key[:place], number, *key[place:]))

        data: Any = LazyArray(whole.shape[:place] + whole.shape[place + 1 :], whole.dtype, read)
        if isinstance(whole.data, np.ndarray):
            data = np.moveaxis(whole.data, place, 0)[number]
        names = whole.channels[number : number + 1]
        name = "".join(names) or f"{whole.name} channel {number}"
        one = replace(whole, data=data, axes=whole.axes.replace("C", ""), channels=names, name=name)
        one = with_acquisition(one, acquisition_of(whole).channel(number))
        return with_colours(one, [colours_of(whole)[number]])

    return [(channel(number), Member(whole, number)) for number in range(whole.size("C"))]


def composite_with(layer: Any, layers: Sequence[Any]) -> list[Any]:
    """The layers that show the channels of the same image, in their order."""

    def member(each: Any) -> Member | None:
        return member_of(each.metadata, each.data.shape)

    def is_alike(each: Any) -> bool:
        if not isinstance(each, Image) or each.rgb or each.data.shape != layer.data.shape:
            return False
        is_placed_alike = all(
            np.array_equal(getattr(each, name), getattr(layer, name)) for name in ("scale", "translate")
        )
        return is_placed_alike or bool(member(each))  # a user may have shifted a channel to align it

    if not is_alike(layer):
        return [layer]
    if own := member(layer):
        # Of a layer and its duplicate, the one that was asked about serves, and else the first.
        found = ((member(each), each) for each in [*reversed(layers), layer] if is_alike(each))
        by_number = {other.number: each for other, each in found if other and other.whole is own.whole}
        return [by_number[number] for number in sorted(by_number)]
    # As napari and other readers split an image: one after the other, in other colours, each added to those below.
    runs: list[list[Any]] = [[]]
    for each in layers:
        run, is_plain = runs[-1], is_alike(each) and not member(each)
        goes_on = is_plain and run and each.blending == "additive" and each.dtype == run[0].dtype
        goes_on = goes_on and each.source.path == run[0].source.path
        if not (goes_on and all(each.colormap.name != other.colormap.name for other in run)):
            runs.append(run := [])
        run += [each] * is_plain
    return next((run for run in runs if layer in run), [layer])
