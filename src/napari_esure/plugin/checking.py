"""What Denoise and Apply share: the choice of several images, and the verdict, strength and checks of a result."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QSlider

from napari_esure.events import Notice
from napari_esure.io.guard import Guard
from napari_esure.plugin import controls, work
from napari_esure.plugin.comparison import ComparisonButtons
from napari_esure.plugin.controls import Menu, Text, button, folded, group, row
from napari_esure.plugin.dock import Dock
from napari_esure.plugin.labels import reword_for_napari
from napari_esure.plugin.layers import BACKING, Snapshot
from napari_esure.plugin.opening import ReopenButton
from napari_esure.plugin.profile_plot import ProfilePlot
from napari_esure.plugin.results import replace_contents
from napari_esure.plugin.saving import SaveResultButton
from napari_esure.plugin.sources import AllChannelsBox, AxesEdit, OtherLayersBox
from napari_esure.plugin.work import Job, Restored

if TYPE_CHECKING:
    from napari_esure.results.outcome import Outcome

PERCENT = 100


class CheckingDock(Dock):
    def __init__(self, viewer: Any) -> None:
        super().__init__(viewer)
        self.all_channels = AllChannelsBox(self.source)
        self.with_selected = OtherLayersBox(self.source)
        self.reopen_button = ReopenButton(self.source, self.launch)
        self.axes = AxesEdit()
        self.comparison_buttons = ComparisonButtons(self.comparison)
        self.save_result_button = SaveResultButton(self.results, self.launch)
        self._restored: list[Restored] = []
        self.verdict, self.figures = Text(), Text()
        self.details = folded("Details", self.figures)
        self.slider, self._percent = QSlider(Qt.Orientation.Horizontal), QLabel(f"{PERCENT}%")
        self.slider.setRange(0, PERCENT)
        self.slider.setValue(PERCENT)
        self.slider.setToolTip("The restored image's share of the result. The rest is the original.")
        self.slider.valueChanged.connect(self._mix)
        residual = button("Residual", "Show what was removed. It should look like noise.", self.show_residual)
        error = button("Error map", "Show where the result is least certain.", self.show_error_map)
        self._maps, self.profile = (residual, error), ProfilePlot(self.viewer, residual, error)
        strength = row(QLabel("Strength"), self.slider, self._percent)
        self.heading = Text()
        self.checks = group(self.heading, self.verdict, self.details, strength, self.profile)
        self.more = Menu("More", "The report, and other things to keep.")
        self.report_action = self.more.offer("Report…", "Save one HTML page about this run.", self._ask_for_report)
        self.keeping = group("Keep", row(self.save_result_button, self.more))
        self.follow(self.viewer.layers.selection.events.active, self.profile.follow)
        self.follow(self.viewer.dims.events.point, self.profile.update_soon)
        self.follow(self.viewer.events.theme, self.profile.redraw)

    @property
    def strength(self) -> float:
        return self.slider.value() / PERCENT

    @property
    def outcomes(self) -> list[tuple[Snapshot, Outcome]]:
        """At the strength that is shown."""
        return [(each.source, each.outcome.with_strength(self.strength)) for each in self._restored]

    def refresh(self) -> None:
        super().refresh()
        self.all_channels.refresh()
        self.with_selected.refresh()
        self.reopen_button.refresh()
        self.save_result_button.refresh(is_idle=not self.runner.busy)
        self._restored = [each for each in self._restored if self.results.result_of(each.source)]
        self.heading.setText(f"Check {', '.join(each.source.name for each in self._restored)}")
        self.checks.setVisible(bool(self._restored))
        for control in (*self._maps, self.slider, self.report_action):
            control.setEnabled(bool(self._restored) and not self.runner.busy)

    def begin_run(self) -> list[Snapshot]:
        """Return snapshots of the images that are chosen, which become the sources of a new run."""
        images: list[list[Any]] = []
        for layer in [self.source.require_layer(), *self.with_selected.chosen_layers()]:
            if not any(layer in channels for channels in images):
                images.append(self.all_channels.layers_with(layer))
        return self.results.begin_run(images)

    def forget_outcomes(self) -> None:
        """Their layers stay as they are."""
        self._restored = []
        self.slider.setValue(PERCENT)

    def show_residual(self) -> None:
        self.launch(lambda: self._showing("residual", [(source, each.residual()) for source, each in self.outcomes]))

    def show_error_map(self) -> None:
        self.launch(lambda: self._showing("error", [(s, each.restoration.error_map()) for s, each in self.outcomes]))

    def save_report(self, path: Path) -> None:
        self.launch(lambda: _reporting(*self.outcomes[0], path))

    def receive(self, event: Any) -> None:
        if not isinstance(event, Restored):
            return super().receive(event)
        self._restored.insert(0, event)  # the first is restored last
        self._tell()
        self.runner.keep_only_warnings()
        if results := self.results.result_of(event.source):
            self.profile.compare(self.results.original_of(event.source), results)
        self.refresh()

    def detach(self) -> None:
        super().detach()
        self.profile.detach()

    def _tell(self) -> None:
        lines, verdicts, outcomes = [], [], [outcome for _, outcome in self.outcomes]
        for outcome in outcomes:
            stack, own = outcome.restoration.stack, outcome.verdicts
            lines += [f"{stack.name}, " * (len(outcomes) > 1 and each.name != stack.name) + str(each) for each in own]
            # The user may have meant the other job, or other axes.
            lines += [f"{outcome.restoration.job.capitalize()}."] * (stack.dtype.kind == "c")
            lines += [f"The axes were taken as {stack.axes}."] * (stack.guessed and len(stack.shape) > 2)
            verdicts += own
        self.verdict.setText(reword_for_napari("\n".join(lines), self.NAME))
        found = [str(analysis) for outcome in outcomes for analysis in outcome.restoration.analyses]
        details = [f"{each.name}: {each.details}" for each in verdicts]
        self.figures.setText(reword_for_napari("\n".join([*details, *found]), self.NAME))

    def _mix(self) -> None:
        self._percent.setText(f"{self.slider.value()}%")
        for source, outcome in self.outcomes:
            layers = self.results.all_layers_of(source)
            verb = outcome.restoration.analyses[0].channel.encoding.verb
            decibels = any(layer.metadata[BACKING].decibels for layer in layers)
            mixed = work.make_layers_like(source, outcome.result, verb, is_lazy=self.strength < 1, decibels=decibels)
            for layer, (data, look, _) in zip(layers, mixed.layers, strict=True):
                replace_contents(layer, data, look)
        self._tell()
        self.profile.update_soon()

    def _showing(self, kind: str, stacks: Sequence[Any]) -> Job:
        """A map does not follow the slider, so its name has the strength."""
        suffix = kind + f" at {self.slider.value()}%" * (self.strength < 1)
        return (
            event
            for source, stack in reversed(stacks)
            for event in work.show_stack(source, suffix, stack, linked=False, is_result=False)
        )

    def _ask_for_report(self) -> None:
        if path := controls.ask_to_save(self, "Save the report", "report.html", "Web pages (*.html)"):
            self.save_report(path)


def _reporting(source: Snapshot, outcome: Outcome, path: Path) -> Job:
    from napari_esure.workflows.report import write_report

    # The dialog has asked about replacing it.
    write_report(Guard(outcome.result.inputs, overwrite=True).claim(path), outcome)
    yield Notice(f"Saved {path}, about {source.name}.")
