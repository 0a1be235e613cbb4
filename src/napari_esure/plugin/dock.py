"""The base class of the plugin's napari widgets, with the parts that all of them have.

All work takes one route from a button to the viewer. A click calls `launch`, which reads the controls in the GUI thread
and makes a task: a generator that does the work and yields events. The `Runner` advances the task in a worker thread,
and passes each event back to `receive`, which shows it.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QDockWidget, QPushButton, QWidget

from napari_esure.errors import InputError
from napari_esure.plugin import work
from napari_esure.plugin.comparison import Comparison
from napari_esure.plugin.controls import LayerChoice, make_button, make_row
from napari_esure.plugin.opening import DecibelsBox, OpenMenu
from napari_esure.plugin.panel import Panel
from napari_esure.plugin.results import Results
from napari_esure.plugin.runner import Runner
from napari_esure.plugin.sources import SourceChoice, list_usable_layers
from napari_esure.plugin.work import WidgetTask


class Dock(Panel):
    """The base of the widgets.

    A widget adds its own parts, and lays them out with `build`, together with `source_row`, `decibels`,
    `stop_button` and `runner`. It starts work with `launch`, and gets what the work yields in `receive`.

    Attributes
    ----------
    runner : Runner
        Runs one task at a time, and shows its progress and its messages.
    source : SourceChoice
        The list in which the user chooses the layer to work on.
    comparison : Comparison
        Arranges an original and its result in the viewer.
    results : Results
        Adds the layers that a task yields to the viewer, and keeps track of them.
    opener : OpenMenu
        Opens files with the package's own readers.
    decibels : DecibelsBox
        Chooses the scale on which complex data are shown.
    """

    NAME: ClassVar[str]  # as in napari's menu, and in `labels.LABELS`

    def __init__(self, viewer: Any) -> None:
        super().__init__(viewer)
        self.runner = Runner(self.NAME)
        self.stop_button = make_button("Stop", "Stop the work.", self.runner.stop)
        self.source = SourceChoice(self.viewer)
        self.comparison = Comparison(self.viewer, parent=self)
        self.results = Results(self.source, self.comparison)
        self.opener = OpenMenu(self.comparison, self.launch)
        self.decibels = DecibelsBox(self.source, self.launch)
        self.source_row = make_row(self.source, self.opener)
        # The list of layers takes the spare width.
        self.source_row.layout().setStretch(0, 1)  # type: ignore[union-attr]
        self._start_buttons: list[QWidget] = []

        layers = self.viewer.layers
        for emitter in (layers.events.inserted, layers.events.removed, layers.events.renamed):
            self.follow(emitter, self._offer_layers)
        for emitter in (layers.events.inserted, layers.events.removed):
            self.follow(emitter, self.comparison.follow_layers)
        self.follow(layers.selection.events.active, self.source.follow_selection)
        self.follow(layers.selection.events.changed, self._on_selection)

    def make_start_button(self, text: str, tooltip: str, action: Callable[[], Any]) -> QPushButton:
        """Make a button that is enabled only while no work runs."""
        button = make_button(text, tooltip, action)
        self._start_buttons.append(button)
        return button

    def build(self, *parts: QWidget, footer: QWidget | None = None) -> None:
        """Lay the parts out from top to bottom, and begin to follow the viewer and the runner."""
        super().build(*parts, footer=footer)
        self.runner.produced.connect(self.receive)
        self.runner.changed.connect(self.refresh)
        self.source.currentIndexChanged.connect(self.refresh)
        self.refresh()

    def refresh(self) -> None:
        """Show and enable the controls that can be used now, and hide or disable the others."""
        self.stop_button.setVisible(self.runner.busy)
        for control in self._start_buttons:
            control.setEnabled(not self.runner.busy)
        self.results.forget_deleted()
        self.decibels.refresh()

    def launch(self, prepare: Callable[[], WidgetTask]) -> None:
        """Start work, unless some runs already. `prepare` reads the controls and returns the work."""
        if self.runner.busy:
            return
        try:
            with self.results.keep_last_run_if_refused():
                self.runner.start(prepare())
        except InputError as error:
            self.runner.show_failure(str(error))

    def receive(self, event: Any) -> None:
        """Pass what the work has yielded to the part that shows it."""
        if isinstance(event, work.NewMagnitude):
            self.decibels.show_magnitude(event)
        elif isinstance(event, work.NewLayers):
            if event.source is None:  # the layers were read from a file, and not computed from another image
                self.opener.add_layers(event)
            else:
                self.results.add_layers(event, event.source)

    def detach(self) -> None:
        """Stop the work, remove its preview, and stop following the viewer."""
        self.runner.stop()
        self.results.close_preview()
        super().detach()

    def changeEvent(self, event: QEvent | None) -> None:
        """Give the dock's tab a short name. With the plugin's name after each, as napari has them, none would fit."""
        dock = self.parent()
        if event is not None and event.type() == QEvent.Type.ParentChange and isinstance(dock, QDockWidget):
            menu_entry: Any = dock.toggleViewAction()
            full_name = menu_entry.text()
            dock.setWindowTitle(self.NAME)
            menu_entry.setText(full_name)
        super().changeEvent(event)

    def _offer_layers(self, _: Any = None) -> None:
        for choice in self.findChildren(LayerChoice):
            choice.offer(list_usable_layers(self.viewer))
        self.refresh()

    def _on_selection(self, _: Any = None) -> None:
        self.refresh()
