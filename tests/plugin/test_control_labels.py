import numpy as np
import pytest
from napari.components import ViewerModel
from qtpy.QtWidgets import QAbstractButton, QComboBox, QLabel, QWidget
from scenes import white

from napari_esure.events import Notice
from napari_esure.plugin.apply_widget import ApplyWidget
from napari_esure.plugin.denoise_widget import DenoiseWidget
from napari_esure.plugin.labels import LABELS
from napari_esure.plugin.measure_widget import MeasureWidget
from napari_esure.plugin.noise_widget import TABLE_ROWS, NoiseWidget
from napari_esure.plugin.reconstruct_widget import ReconstructWidget

WIDGETS = [NoiseWidget, DenoiseWidget, ApplyWidget, MeasureWidget, ReconstructWidget]


@pytest.mark.parametrize("kind", WIDGETS)
def test_messages_name_only_controls_that_the_widget_has(make, viewer, kind):
    widget = make(kind, viewer)
    shown = {control.text() for control in widget.findChildren((QLabel, QAbstractButton))}
    shown |= {choice.itemText(entry) for choice in widget.findChildren(QComboBox) for entry in range(choice.count())}
    if kind is NoiseWidget:
        shown |= {label for label, _ in TABLE_ROWS.values()}
    assert set(LABELS[kind.NAME].values()) <= shown


@pytest.mark.parametrize("kind", WIDGETS)
def test_a_widget_builds_no_control_that_it_leaves_out(make, viewer, kind):
    widget = make(kind, viewer)
    controls = {name: part for name, part in vars(widget).items() if isinstance(part, QWidget)}
    assert [name for name, control in controls.items() if not widget.isAncestorOf(control)] == []


def test_a_notice_names_controls_or_the_command_line(make, viewer, settle):
    widget = make(ApplyWidget, viewer)
    notices = [Notice("(--keep-outliers leaves them)"), Notice("Give --pair."), Notice("Use --overwrite.", True)]
    widget.launch(lambda: (notice for notice in notices))
    settle(widget)
    assert widget.runner.status.text().splitlines() == [
        '("Keep outliers" leaves them)',
        'Give "Second exposure" in the Denoise widget.',
        "Use --overwrite (needs the command line).",
    ]


def test_an_error_names_controls(make, viewer, settle, errors):
    widget = make(ReconstructWidget, viewer)
    widget.start()
    settle(widget)
    assert '"Deconvolve by a bead"' in errors()[0]
    assert "--" not in errors()[0]


def test_findings_and_details_name_the_control_that_removes_a_fault(make, settle):
    y, x = np.mgrid[:120, :120]
    viewer = ViewerModel()
    viewer.add_image(white(100 + 30 * np.cos(x / 1.5 + y**2 / 40), 5))  # curved fringes, which may be a ripple
    noise = make(NoiseWidget, viewer)
    noise.measure()
    settle(noise)
    assert '"Remove even in doubt" = ripple in the Denoise widget)' in noise.summary.text()
    denoise = make(DenoiseWidget, viewer, steps=1)
    denoise.start()
    settle(denoise)
    assert '"Remove even in doubt" = ripple)' in denoise.details_text.text()
