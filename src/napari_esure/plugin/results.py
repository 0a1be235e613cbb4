"""Adding the results of a widget's work to the napari viewer, and remembering which layer is which.

A run is what one click starts. It works on snapshots, which are its images as they were at that click. Each image has
its original layers, one for each channel, and gets a result with as many. Until then it may have a live preview. A map
is any other image that is computed from it, such as the residual or the error.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from napari.experimental import link_layers, unlink_layers

from napari_esure.errors import InputError
from napari_esure.plugin import work
from napari_esure.plugin.comparison import Comparison
from napari_esure.plugin.layers import BACKING_KEY, PREVIEW_KEY, get_full_resolution
from napari_esure.plugin.preview import Preview
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.sources import SourceChoice, take_snapshot

# A preview's layer has the source's appearance already. To become the result, it needs only these.
RESULT_PROPERTIES = ("name", "translate", "axis_labels", "auto_contrast")


@dataclass
class _Source:
    """One image of a run, with the layers that it was taken from and the latest layers of its result."""

    snapshot: Snapshot
    original_layers: Sequence[Any]
    result_layers: list[Any] = field(default_factory=list)


class Results:
    """The layers of a widget's latest run.

    Attributes
    ----------
    preview : Preview or None
        The preview of the work that is running or was stopped, which the widget sets.
    """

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
        """Forget the last run, and return snapshots of the new run's images.

        Each of `images` is a sequence of layers, one for each channel.
        """
        self._sources = [_Source(take_snapshot(channels), channels) for channels in images]
        return self.sources

    @contextmanager
    def keep_last_run_if_refused(self) -> Iterator[None]:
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

    def get_original_layers(self, snapshot: Snapshot) -> list[Any]:
        """Return the layers that a snapshot was taken from, less those since deleted or given other data."""
        source = self._find(snapshot)
        if source is None:
            return []
        return [
            layer
            for part, layer in zip(snapshot.parts, source.original_layers, strict=True)
            if layer in self.viewer.layers and get_full_resolution(layer.data, layer.multiscale) is part.data
        ]

    def get_result_layers_with_phase(self, snapshot: Snapshot) -> list[Any]:
        """Return all layers of a snapshot's result. A complex result has layers for its phase too."""
        source = self._find(snapshot)
        return [] if source is None else source.result_layers

    def get_result_layers(self, snapshot: Snapshot) -> list[Any]:
        """Return the layers of a snapshot's result, one for each channel. Layers that show a phase are left out."""
        return [layer for layer in self.get_result_layers_with_phase(snapshot) if not _is_phase(layer.metadata)]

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
        else:  # a map is shown beside the original, but does not become a side of the comparison
            self._comparison.show_pair(self.get_original_layers(snapshot), shown)
            for layer in shown:
                layer.colorbar.update({"position": "bottom_left", "visible": True})
        self.viewer.layers.selection = [layer for layer in selected if layer in self.viewer.layers] or shown
        self._source_choice.choose(chosen)

    def show_beside(self, snapshot: Snapshot, results: Sequence[Any], *, linked: bool) -> None:
        """Compare layers with those of `snapshot`. If `linked`, the two sides share their contrast."""
        originals = self.get_original_layers(snapshot)
        if linked:
            share_contrast(originals, results)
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
        return any(layer.metadata.get(PREVIEW_KEY) and layer not in own for layer in self.viewer.layers)

    def _make_layers(self, new: work.NewLayers) -> list[Any]:
        """Put the new pixels in the viewer. A result takes over the layers of its preview where it can."""
        preview = self.preview
        if preview is not None and not (new.is_result and preview.snapshot is new.source):
            preview = None  # it is not the preview of these layers
        layers = []
        channel = 0
        for data, layer_kwargs, _ in new.layers:
            is_phase = _is_phase(layer_kwargs["metadata"])
            layer = None
            if preview is not None and not is_phase and not layer_kwargs.get("multiscale"):
                layer = preview.take_layer(channel)
            if layer is None:
                # A map is added hidden, so that it is hidden again when the user's own layout is brought back.
                layer = self.viewer.add_image(data, **{"visible": new.is_result, **layer_kwargs})
            else:
                _turn_into_result(layer, data, layer_kwargs, linked=new.linked)
            layers.append(layer)
            if not is_phase:
                channel += 1
        if preview is not None:
            self.close_preview()
        return layers


def share_contrast(originals: Sequence[Any], results: Sequence[Any]) -> None:
    """Give each result's layer the contrast of its original, now and from now on, if there is one for each."""
    if len(originals) != len(results):
        return
    for original, result in zip(originals, results, strict=True):
        # Linking copies only later changes.
        result.contrast_limits_range = original.contrast_limits_range
        result.contrast_limits = original.contrast_limits
        link_layers([original, result], ("contrast_limits", "gamma"))


def replace_contents(layer: Any, data: Any, layer_kwargs: dict[str, Any]) -> None:
    """Give a layer the pixels of a result, and the stack behind them. It is then no longer marked as a preview."""
    layer.metadata.pop(PREVIEW_KEY, None)
    layer.data = data
    layer.metadata[BACKING_KEY] = layer_kwargs["metadata"][BACKING_KEY]


def _turn_into_result(preview_layer: Any, data: Any, layer_kwargs: dict[str, Any], *, linked: bool) -> None:
    replace_contents(preview_layer, data, layer_kwargs)
    for name in RESULT_PROPERTIES:
        if name in layer_kwargs:
            setattr(preview_layer, name, layer_kwargs[name])
    if not linked:
        unlink_layers([preview_layer])
        preview_layer.contrast_limits_range = layer_kwargs["contrast_limits"]
        preview_layer.contrast_limits = layer_kwargs["contrast_limits"]


def _is_phase(metadata: dict[str, Any]) -> bool:
    return bool(metadata[BACKING_KEY].is_phase)
