"""The parts that every widget has, and the way from a button to background work and back to the viewer."""

from collections.abc import Callable
from typing import Any, ClassVar

from qtpy.QtWidgets import QPushButton, QWidget

from napari_esure.errors import InputError
from napari_esure.plugin import work
from napari_esure.plugin.comparison import Comparison
from napari_esure.plugin.controls import LayerChoice, button, row
from napari_esure.plugin.opening import DecibelsBox, OpenMenu
from napari_esure.plugin.panel import Panel
from napari_esure.plugin.results import Results
from napari_esure.plugin.runner import Runner
from napari_esure.plugin.sources import SourceChoice, usable_layers
from napari_esure.plugin.work import Job


class Dock(Panel):
    """The base of the widgets.

    A widget adds its own parts, and lays them out with `build`, together with `source_row`, `decibels`,
    `stop_button` and `runner`. It starts work with `launch`, and gets what the work yields in `receive`.
    """

    NAME: ClassVar[str]  # as in napari's menu, and in `labels.LABELS`

    def __init__(self, viewer: Any) -> None:
        super().__init__(viewer)
        self.runner = Runner(self.NAME)
        self.stop_button = button("Stop", "Stop the work.", self.runner.stop)
        self.source = SourceChoice(self.viewer)
        self.comparison = Comparison(self.viewer, parent=self)
        self.results = Results(self.source, self.comparison)
        self.opener = OpenMenu(self.comparison, self.launch)
        self.decibels = DecibelsBox(self.source, self.launch)
        self.source_row = row(self.source, self.opener)
        self.source_row.layout().setStretch(0, 1)  # type: ignore[union-attr]
        self._starters: list[QWidget] = []

        layers = self.viewer.layers
        for emitter in (layers.events.inserted, layers.events.removed, layers.events.renamed):
            self.follow(emitter, self._offer_layers)
        for emitter in (layers.events.inserted, layers.events.removed):
            self.follow(emitter, self.comparison.follow_layers)
        self.follow(layers.selection.events.active, self.source.follow_selection)
        self.follow(layers.selection.events.changed, self._on_selection)

    def starter(self, text: str, tooltip: str, action: Callable[[], Any]) -> QPushButton:
        """Make a button that is enabled only while no work runs."""
        made = button(text, tooltip, action)
        self._starters.append(made)
        return made

    def build(self, *parts: QWidget) -> None:
        super().build(*parts)
        self.runner.produced.connect(self.receive)
        self.runner.changed.connect(self.refresh)
        self.source.currentIndexChanged.connect(self.refresh)
        self.refresh()

    def refresh(self) -> None:
        """Offer what can be done now."""
        self.stop_button.setVisible(self.runner.busy)
        for control in self._starters:
            control.setEnabled(not self.runner.busy)
        self.results.forget_deleted()
        self.decibels.refresh()

    def launch(self, prepare: Callable[[], Job]) -> None:
        """Start work, unless some runs already. `prepare` reads the controls and returns the work."""
        if self.runner.busy:
            return
        try:
            with self.results.kept_if_refused():
                self.runner.start(prepare())
        except InputError as error:
            self.runner.fail(str(error))

    def receive(self, event: Any) -> None:
        """Pass what the work has yielded to the part that shows it."""
        if isinstance(event, work.NewView):
            self.decibels.show_view(event)
        elif isinstance(event, work.NewLayers):
            if event.source is None:
                self.opener.add_layers(event)
            else:
                self.results.add_layers(event, event.source)

    def detach(self) -> None:
        self.runner.stop()
        self.results.close_preview()
        super().detach()

    def _offer_layers(self, _: Any = None) -> None:
        for choice in self.findChildren(LayerChoice):
            choice.offer(usable_layers(self.viewer))
        self.refresh()

    def _on_selection(self, _: Any = None) -> None:
        self.refresh()
