"""The base of the Denoise and Apply widgets, with the controls for checking a result and keeping it.

Once an image is restored, these controls show its verdict, which is a sentence about its noise and its estimated error.
They offer the residual, a map of the error, intensity profiles and a report. The strength slider blends the original
back into the result: at 100% the result is the network's output, and at 0% it is the original.

A source is a `Snapshot`: an image's layers as they were when work began. An `Outcome` is a result with what was
measured on it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QSlider

from napari_esure.data.stack import Stack
from napari_esure.events import Notice
from napari_esure.io.guard import Guard
from napari_esure.plugin import work
from napari_esure.plugin.comparison import ComparisonButtons
from napari_esure.plugin.controls import Menu, Text, make_button, make_collapsible, make_group, make_row
from napari_esure.plugin.dialogs import ask_to_save
from napari_esure.plugin.dock import Dock
from napari_esure.plugin.labels import reword_for_napari
from napari_esure.plugin.layers import BACKING_KEY
from napari_esure.plugin.opening import ReopenButton
from napari_esure.plugin.origin import OriginText
from napari_esure.plugin.profile_plot import ProfilePlot
from napari_esure.plugin.recovery_plot import RecoveryPlot
from napari_esure.plugin.results import replace_contents
from napari_esure.plugin.saving import SaveResultButton
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.sources import AllChannelsBox, AxesEdit, OtherLayersBox
from napari_esure.plugin.work import Restored, WidgetTask

if TYPE_CHECKING:
    from napari_esure.results.outcome import Outcome

FULL_STRENGTH = 100  # percent, in which the slider counts


class CheckingDock(Dock):
    """A widget that restores one or more images, and lets the user check the results.

    A subclass lays out the controls that choose the images, and `comparison_buttons` and `check_group`. Its footer is
    `keep_row`.
    """

    def __init__(self, viewer: Any) -> None:
        super().__init__(viewer)
        self._restored: list[Restored] = []

        # What to work on.
        self.origin = OriginText(self.source)
        self.all_channels = AllChannelsBox(self.source)
        self.with_selected = OtherLayersBox(self.source)
        self.reopen_button = ReopenButton(self.source, self.launch)
        self.axes = AxesEdit()

        # Checking the result.
        self.comparison_buttons = ComparisonButtons(self.comparison)
        self.heading = Text()
        self.verdict = Text()
        self.details_text = Text()
        self.recovery_plot = RecoveryPlot()
        self.details = make_collapsible("Details", self.recovery_plot, self.details_text)
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setRange(0, FULL_STRENGTH)
        self.slider.setValue(FULL_STRENGTH)
        self.slider.setToolTip("The restored image's share of the result. The rest is the original.")
        self.slider.valueChanged.connect(self._apply_strength)
        self._strength_label = QLabel(f"{FULL_STRENGTH}%")
        self._map_buttons = (
            make_button("Residual", "Show what was removed. It should look like noise.", self.show_residual),
            make_button("Error map", "Show where the result is least certain.", self.show_error_map),
        )
        self.profile = ProfilePlot(self.viewer, *self._map_buttons)
        self.profile.appeared.connect(self.scroll_to)
        strength_row = make_row(QLabel("Strength"), self.slider, self._strength_label)
        self.check_group = make_group(self.heading, self.verdict, self.details, strength_row, self.profile)

        # Keeping it.
        self.save_result_button = SaveResultButton(self.results, self.launch)
        self.more = Menu("More", "The report, and other things to keep.")
        self.report_action = self.more.add_entry("Report…", "Save one HTML page about this run.", self._ask_for_report)
        self.keep_row = make_row(self.save_result_button, self.more)

        self.follow(self.viewer.layers.selection.events.active, self.profile.follow_selection)
        self.follow(self.viewer.dims.events.point, self.profile.update_soon)
        self.follow(self.viewer.events.theme, self.profile.redraw)
        self.follow(self.viewer.events.theme, self._colour_recovery_plot)

    @property
    def strength(self) -> float:
        """The weight of the restored image in the result, from 0 to 1."""
        return self.slider.value() / FULL_STRENGTH

    @property
    def outcomes(self) -> list[tuple[Snapshot, Outcome]]:
        """Each image that was restored, with its result and its estimated error at the present strength."""
        return [(restored.source, restored.outcome.with_strength(self.strength)) for restored in self._restored]

    def refresh(self) -> None:
        """Update the controls. A result whose layers were deleted is no longer checked."""
        super().refresh()
        self.all_channels.refresh()
        self.with_selected.refresh()
        self.reopen_button.refresh()
        self.save_result_button.refresh(is_idle=not self.runner.busy)
        self._restored = [restored for restored in self._restored if self.results.get_result_layers(restored.source)]
        names = ", ".join(f"“{restored.source.name}”" for restored in self._restored)
        self.heading.setText(f"Result for {names}")
        self.check_group.setVisible(bool(self._restored))
        for control in (*self._map_buttons, self.slider, self.report_action):
            control.setEnabled(bool(self._restored) and not self.runner.busy)

    def begin_run(self) -> list[Snapshot]:
        """Return snapshots of the images that are chosen, which become the sources of a new run."""
        images: list[list[Any]] = []
        for layer in [self.source.require_layer(), *self.with_selected.list_chosen_layers()]:
            if not any(layer in channels for channels in images):
                images.append(self.all_channels.find_image_layers(layer))
        return self.results.begin_run(images)

    def forget_outcomes(self) -> None:
        """Stop checking the last results, and reset the strength. Their layers stay as they are."""
        self._restored = []
        self.slider.setValue(FULL_STRENGTH)

    def show_residual(self) -> None:
        """Begin to compute what was removed from each image, and show it as a layer."""
        self.launch(lambda: self._prepare_maps("residual", _make_residual))

    def show_error_map(self) -> None:
        """Begin to estimate the error at each pixel of each result, and show it as a layer."""
        self.launch(lambda: self._prepare_maps("error", _make_error_map))

    def save_report(self, path: Path) -> None:
        """Begin to write an HTML report about the first image."""
        self.launch(lambda: _write_report(*self.outcomes[0], path))

    def receive(self, event: Any) -> None:
        """Show the verdict of an image that has been restored, and pass other events on."""
        if not isinstance(event, Restored):
            super().receive(event)
            return
        self._restored.insert(0, event)  # the images are restored from the last to the first
        self._show_verdicts()
        self.runner.keep_only_warnings()
        result_layers = self.results.get_result_layers(event.source)
        if result_layers:
            self.profile.compare(self.results.get_original_layers(event.source), result_layers)
        self.refresh()

    def detach(self) -> None:
        """Stop the work, and stop following the viewer and its shapes."""
        super().detach()
        self.profile.detach()

    def _show_verdicts(self) -> None:
        """Show a verdict for each channel, and under Details its curves, its numbers and what the analysis found."""
        outcomes = [outcome for _, outcome in self.outcomes]
        lines = []
        details = []
        findings = []
        for outcome in outcomes:
            lines += _describe_outcome(outcome, is_one_of_several=len(outcomes) > 1)
            details += [f"{verdict.name}: {verdict.details}" for verdict in outcome.verdicts]
            findings += [str(analysis) for analysis in outcome.restoration.analyses]
        self.verdict.setText(reword_for_napari("\n".join(lines), self.NAME))
        self.details_text.setText(reword_for_napari("\n".join(details + findings), self.NAME))
        self.recovery_plot.show_verdicts([verdict for outcome in outcomes for verdict in outcome.verdicts])
        self._colour_recovery_plot()

    def _colour_recovery_plot(self, _: Any = None) -> None:
        self.recovery_plot.match_theme(self.viewer.theme)

    def _apply_strength(self) -> None:
        """Give the result layers the blend that the slider asks for, and update what describes them."""
        self._strength_label.setText(f"{self.slider.value()}%")
        for source, outcome in self.outcomes:
            layers = self.results.get_result_layers_with_phase(source)
            blended = work.make_layers_like(
                source,
                outcome.result,
                work.choose_result_suffix(outcome.restoration),
                is_interactive=self.strength < 1,  # the window waits for a blend; full strength needs none
                decibels=any(layer.metadata[BACKING_KEY].decibels for layer in layers),
            )
            for layer, (data, layer_kwargs, _) in zip(layers, blended.layers, strict=True):
                replace_contents(layer, data, layer_kwargs)
        self._show_verdicts()
        self.profile.update_soon()

    def _prepare_maps(self, suffix: str, make_map: Callable[[Outcome], Stack]) -> WidgetTask:
        """Return the task that shows a map of each result, in layers whose names end with `suffix`."""
        maps = [(source, make_map(outcome)) for source, outcome in self.outcomes]
        if self.strength < 1:  # a map does not follow the slider, so its name says what it was made for
            suffix += f" at {self.slider.value()}%"
        return _show_maps(maps, suffix)

    def _ask_for_report(self) -> None:
        if path := ask_to_save(self, "Save the report", "report.html", "Web pages (*.html)"):
            self.save_report(path)


def _describe_outcome(outcome: Outcome, *, is_one_of_several: bool) -> list[str]:
    """Return a line for each channel's verdict, and one for each assumption that the user may not have meant."""
    stack = outcome.restoration.stack
    lines = []
    for verdict in outcome.verdicts:
        if is_one_of_several and verdict.name != stack.name:
            lines.append(f"{stack.name}, {verdict}")
        else:
            lines.append(str(verdict))
    if stack.dtype.kind == "c":  # complex data are either denoised with their phase or despeckled
        lines.append(f"{outcome.restoration.job.capitalize()}.")
    if stack.guessed and len(stack.shape) > 2:
        lines.append(f"The axes were taken as {stack.axes}.")
    return lines


def _make_residual(outcome: Outcome) -> Stack:
    return outcome.residual()


def _make_error_map(outcome: Outcome) -> Stack:
    return outcome.restoration.error_map()


def _show_maps(maps: Sequence[tuple[Snapshot, Stack]], suffix: str) -> WidgetTask:
    for source, stack in reversed(maps):  # the first image comes last, so that it stays in view
        yield from work.show_stack(source, suffix, stack, linked=False, is_result=False)


def _write_report(source: Snapshot, outcome: Outcome, path: Path) -> WidgetTask:
    from napari_esure.workflows.report import write_report

    guard = Guard(outcome.result.inputs, overwrite=True)  # the dialog has asked about replacing the file
    write_report(guard.claim(path), outcome)
    yield Notice(f"Saved {path}, about {source.name}.")
