import pytest
from napari.components import ViewerModel
from napari.utils.notifications import notification_manager

from napari_esure.plugin import work
from napari_esure.plugin.denoise_widget import DenoiseWidget
from napari_esure.results import restoration


@pytest.fixture(autouse=True)
def one_pass(monkeypatch):
    """A small image would be restored in eight orientations, which these tests are not about."""
    monkeypatch.setattr(restoration, "MAX_PIXEL_PASSES", 1)


@pytest.fixture
def viewer(noisy):
    viewer = ViewerModel()
    viewer.add_image(noisy, name="noisy")
    return viewer


@pytest.fixture
def small_image(viewer, noisy):
    """For a test that does not look at the quality of a result."""
    viewer.layers["noisy"].data = noisy[:48, :48]


@pytest.fixture
def settle(qtbot):
    return lambda widget: qtbot.waitUntil(lambda: not widget.runner.busy, timeout=120_000)


@pytest.fixture
def make(qtbot, settle):
    """Makes widgets, and sees that their work has ended before they go."""
    made = []

    def make(kind, viewer, steps=3):
        made.append(widget := kind(viewer))
        if "steps" in getattr(getattr(widget, "advanced", None), "controls", ()):
            widget.advanced.controls["steps"].value = str(steps)
        return widget

    yield make
    for widget in made:
        widget.runner.stop()
        settle(widget)
        widget.deleteLater()
    work.just_trained.denoiser = None


@pytest.fixture
def train(make, viewer):
    return make(DenoiseWidget, viewer)


@pytest.fixture
def errors():
    start = len(notification_manager.records)
    return lambda: [record.message for record in notification_manager.records[start:] if record.severity == "error"]
