"""The layers of a widget's latest run: its sources, its preview and its results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from napari.experimental import link_layers, unlink_layers

from napari_esure.errors import InputError
from napari_esure.plugin import work
from napari_esure.plugin.comparison import Comparison
from napari_esure.plugin.layers import BACKING, Snapshot, full_resolution
from napari_esure.plugin.preview import Preview
from napari_esure.plugin.sources import SourceChoice, take_snapshot

# A preview's layer has the source's look already. To become the result, it needs only these.
RESULT_PROPERTIES = ("name", "translate", "axis_labels", "auto_contrast")


@dataclass
class _Source:
    """One image of a run, with the layers that it was taken from and the latest layers of its result."""

    snapshot: Snapshot
    original_layers: Sequence[Any]
    result_layers: list[Any] = field(default_factory=list)


class Results:
    """Adds what the work produces to the viewer, beside its source, and remembers which layer is which."""

    def __init__(self, source_choice: SourceChoice, comparison: Comparison) -> None:
        self.viewer = source_choice.viewer
        self.preview: Preview | None = None
        self._source_choice = source_choice
        self._comparison = comparison
        self._sources: list[_Source] = []

    @property
    def sources(self) -> list[Snapshot]:
        """Return the images with which the latest run began."""
        return [source.snapshot for source in self._sources]

    @property
    def has_layers(self) -> bool:
        """Return whether the latest run has a result in the viewer."""
        return any(source.result_layers for source in self._sources)

    def begin_run(self, images: Sequence[Sequence[Any]]) -> list[Snapshot]:
        """Forget the last run, and return snapshots of the new one's images. Each is the layers of its channels."""
        self._sources = [_Source(take_snapshot(channels), channels) for channels in images]
        return self.sources

    @contextmanager
    def kept_if_refused(self) -> Iterator[None]:
        """Keep the last run as the latest, if a new one is refused with an InputError."""
        earlier = self._sources
        try:
            yield
        except InputError:
            self._sources = earlier
            raise

    def forget_deleted(self) -> None:
        """Forget each result whose layers the user has all deleted."""
        for source in self._sources:
            if not any(layer in self.viewer.layers for layer in source.result_layers):
                source.result_layers = []

    def original_of(self, snapshot: Snapshot) -> list[Any]:
        """Return the layers that a snapshot was taken from, less those since deleted or given other data."""
        source = self._find(snapshot)
        if source is None:
            return []
        return [
            layer
            for part, layer in zip(snapshot.parts, source.original_layers, strict=True)
            if layer in self.viewer.layers and full_resolution(layer.data, layer.multiscale) is part.data
        ]

    def all_layers_of(self, snapshot: Snapshot) -> list[Any]:
        """Return the layers of a snapshot's result, with that of the phase if it is complex."""
        source = self._find(snapshot)
        return [] if source is None else source.result_layers

    def result_of(self, snapshot: Snapshot) -> list[Any]:
        """Return the layers of a snapshot's result, one for each channel. That of a phase is left out."""
        return [layer for layer in self.all_layers_of(snapshot) if not _is_phase(layer.metadata)]

    def add_layers(self, new: work.NewLayers, snapshot: Snapshot) -> None:
        """Show a result or a map of `snapshot` beside its layers, and leave the user's selection as it was."""
        selected = list(self.viewer.layers.selection)
        chosen = self._source_choice.layer
        added = self._make_layers(new)
        shown = [layer for layer in added if not _is_phase(layer.metadata)]
        if new.is_result:
            source = self._find(snapshot)
            if source is not None:
                source.result_layers = added
            self.show_beside(snapshot, shown, linked=new.linked)
        else:
            self._comparison.show_pair(self.original_of(snapshot), shown)
            for layer in shown:
                layer.colorbar.update({"position": "bottom_left", "visible": True})
        self.viewer.layers.selection = [layer for layer in selected if layer in self.viewer.layers] or shown
        self._source_choice.choose(chosen)

    def show_beside(self, snapshot: Snapshot, results: Sequence[Any], *, linked: bool) -> None:
        """Compare layers with those of `snapshot`. If `linked`, the two sides share their contrast."""
        originals = self.original_of(snapshot)
        if linked and len(originals) == len(results):
            for original, result in zip(originals, results, strict=True):
                # Linking copies only later changes.
                result.contrast_limits_range = original.contrast_limits_range
                result.contrast_limits = original.contrast_limits
                link_layers([original, result], ("contrast_limits", "gamma"))
        self._comparison.compare(originals, results, at_once=not self._is_another_preview_running())

    def close_preview(self) -> None:
        """Remove the preview's layers, if there are any."""
        preview = self.preview
        self.preview = None  # first, because removing a layer refreshes the widget, which may call this again
        if preview is not None:
            preview.close()

    def _find(self, snapshot: Snapshot) -> _Source | None:
        return next((source for source in self._sources if source.snapshot is snapshot), None)

    def _is_another_preview_running(self) -> bool:
        """Return whether the user is watching another widget's work, which must stay in view."""
        own = () if self.preview is None else self.preview.layers.values()
        return any(layer.metadata.get(work.PREVIEW) and layer not in own for layer in self.viewer.layers)

    def _make_layers(self, new: work.NewLayers) -> list[Any]:
        """Put the new pixels in the viewer. A result takes over the layers of its preview where it can."""
        preview = self.preview
        if preview is not None and not (new.is_result and preview.snapshot is new.source):
            preview = None
        layers = []
        channel = 0
        for data, look, _ in new.layers:
            is_phase = _is_phase(look["metadata"])
            layer = None
            if preview is not None and not is_phase and not look.get("multiscale"):
                layer = preview.take(channel)
            if layer is None:
                # A map is hidden in the user's own layout.
                layer = self.viewer.add_image(data, **{"visible": new.is_result, **look})
            else:
                _turn_into_result(layer, data, look, linked=new.linked)
            layers.append(layer)
            if not is_phase:
                channel += 1
        if preview is not None:
            self.close_preview()
        return layers


def replace_contents(layer: Any, data: Any, look: dict[str, Any]) -> None:
    """Give a layer the pixels of a result. If it was a preview, it no longer is."""
    layer.metadata.pop(work.PREVIEW, None)
    layer.data = data
    layer.metadata[BACKING] = look["metadata"][BACKING]


def _turn_into_result(preview_layer: Any, data: Any, look: dict[str, Any], *, linked: bool) -> None:
    replace_contents(preview_layer, data, look)
    for name in RESULT_PROPERTIES:
        if name in look:
            setattr(preview_layer, name, look[name])
    if not linked:
        unlink_layers([preview_layer])
        preview_layer.contrast_limits_range = look["contrast_limits"]
        preview_layer.contrast_limits = look["contrast_limits"]


def _is_phase(metadata: dict[str, Any]) -> bool:
    return bool(metadata[BACKING].is_phase)
