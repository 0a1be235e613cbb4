from dataclasses import replace

import numpy as np
import pytest
from napari.components import ViewerModel
from napari.utils.notifications import notification_manager
from scenes import white

import napari_esure as ne
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.spectral import SpectralAxis
from napari_esure.events import Notice
from napari_esure.plugin import files
from napari_esure.plugin.apply_widget import ApplyWidget
from napari_esure.plugin.channels import as_channel_layers
from napari_esure.plugin.curve_axes import find_coordinates, find_spectrum_axis, find_trace_axis
from napari_esure.plugin.noise_widget import NoiseWidget
from napari_esure.plugin.profile_plot import ProfilePlot
from napari_esure.plugin.runner import MAX_SHOWN_WARNINGS
from napari_esure.plugin.snapshot import Snapshot

CORNERS = np.array([[9.5, 19.5], [13.5, 24.5]])
BOX = (slice(10, 14), slice(20, 25))  # the pixels inside those corners


def make_stack(axes, **lengths):
    shape = [{"Y": 32, "X": 40, **lengths}[axis] for axis in axes]
    names = tuple(f"{500 + 10 * index} nm" for index in range(lengths.get("C", 0)))
    return ne.Stack(white(np.full(shape, 50.0), 5), axes, channels=names, name="raw")


def add(viewer, stack):
    return [viewer.add_image(data, **look) for data, look, _ in as_channel_layers(stack)]


def average(pixels):
    return pixels[..., *BOX].mean((-2, -1))


@pytest.fixture
def compare(qtbot):
    """Makes a plot of a stack and of its double, with a region drawn."""
    plots = []

    def compare(stack):
        viewer = ViewerModel()
        doubled = LazyArray(stack.shape, stack.dtype, lambda key: 2 * stack.read(key))
        plots.append(plot := ProfilePlot(viewer))
        plot.compare(add(viewer, stack), add(viewer, replace(stack, data=doubled, name="doubled")))
        viewer.dims.events.point.connect(plot.update_soon)
        viewer.add_shapes([CORNERS], shape_type="rectangle")
        plot.follow_selection()
        qtbot.waitUntil(lambda: plot.curves is not None)
        return plot

    yield compare
    for plot in plots:
        plot.detach()
        plot.deleteLater()


@pytest.fixture
def after(qtbot):
    def after(plot, action):
        before = plot.curves
        action()
        qtbot.waitUntil(lambda: plot.curves is not None and plot.curves is not before)
        return plot.curves

    return after


def test_the_sample_is_one_layer_with_a_slider():
    ((data, look, _),) = files.spectral()
    assert (data.shape, look["axis_labels"]) == ((32, 256, 256), ["C", "Y", "X"])


def test_many_channels_stay_one_layer_and_a_region_gives_both_spectra(make, settle, after, model_path, tmp_path):
    ne.write_stack(tmp_path / "raw.tif", make_stack("CYX", C=12))
    widget = make(ApplyWidget, ViewerModel())
    widget.opener.open(tmp_path / "raw.tif")
    settle(widget)
    widget.model.setText(str(model_path))
    widget.apply()
    settle(widget)
    raw, result = widget.viewer.layers
    assert widget.profile.region_button.isHidden()
    widget.profile.spectrum_button.click()
    curves = after(widget.profile, lambda: widget.viewer.layers[-1].add_rectangles([CORNERS]))
    assert (curves.label, list(curves.x)) == ("wavelength (nm)", list(range(500, 620, 10)))
    np.testing.assert_allclose([*curves.by_name.values()], [average(raw.data), average(result.data)], rtol=1e-5)


def test_a_spectral_movie_gives_the_spectrum_in_view_and_the_trace_on_request(compare, after):
    stack = replace(make_stack("TZCYX", T=5, Z=3, C=9), scale={"T": 0.5})
    plot = compare(stack)
    curves = after(plot, lambda: plot.viewer.dims.set_current_step((0, 1, 2), (4, 0, 7)))
    np.testing.assert_allclose(curves.by_name["raw"], average(stack.data[4, 0]), rtol=1e-5)
    curves = after(plot, plot.region_button.click)
    assert curves.label == "time (s)"
    np.testing.assert_allclose(curves.by_name["raw"], average(stack.data[:, 0, 7]), rtol=1e-5)
    assert after(plot, plot.spectrum_button.click).label == "wavelength (nm)"


@pytest.mark.parametrize("axes", ["CYX", "YXC"])
def test_the_eight_layers_of_a_composite_give_one_spectrum(compare, after, axes):
    stack = make_stack(axes, C=8)
    plot = compare(stack)
    means = average(np.moveaxis(stack.data, axes.index("C"), 0))
    assert plot.curves.label == "wavelength (nm)"
    np.testing.assert_allclose([*plot.curves.by_name.values()], [means, 2 * means], rtol=1e-5)
    del plot.viewer.layers[0]
    assert list(after(plot, plot.update_soon).by_name) == ["doubled"]


def test_a_few_stains_have_a_trace_and_no_spectrum(compare):
    plot = compare(make_stack("ZCYX", Z=4, C=7))
    assert plot.spectrum_button.isHidden()
    assert (plot.curves.label, len(plot.curves.by_name)) == ("frame", 14)


def test_an_axis_that_the_file_names_gives_a_spectrum_for_each_stain(compare):
    stack = make_stack("CQYX", C=2, Q=6).with_spectral_axis(SpectralAxis(1, "lifetime"))
    plot = compare(stack)
    assert plot.region_button.isHidden()
    assert plot.curves.label == "lifetime (index)"
    np.testing.assert_allclose(plot.curves.by_name["510 nm"], average(stack.data[1]), rtol=1e-5)


def test_a_large_file_is_asked_for_the_region_alone_and_not_plane_by_plane(compare):
    shape = (128, 128, 2048)
    reads = []

    def read(key):
        reads.append(values := np.broadcast_to(np.arange(2048, dtype=np.float32), shape)[key])
        return values

    plot = compare(ne.Stack(LazyArray(shape, np.float32, read), "YXC", name="raw"))
    np.testing.assert_allclose(plot.curves.by_name["raw"], np.arange(2048))
    assert len(reads) < 50  # napari reads a few planes to show them
    assert sum(values.size for values in reads) < np.prod(shape) / 50


def test_an_edit_to_a_lazy_layer_counts():
    shape = (2048, 128, 128)
    zeros = LazyArray(shape, np.uint8, lambda key: np.broadcast_to(np.uint8(0), shape)[key])
    (layer,) = add(ViewerModel(), ne.Stack(zeros, "CYX"))
    layer.data[3, 4, 5] = 7
    assert Snapshot.from_layer(layer).to_stack().read((3, 4, 5)) == 7


@pytest.mark.parametrize(
    ("name", "label", "first_two"),
    [
        (lambda index: f"{700 - 2.5 * index}nm", "wavelength (nm)", [700, 697.5]),
        (lambda index: f"{500 + 10 * index}-{510 + 10 * index} nm", "wavelength (nm)", [505, 515]),
        (lambda index: f"{index - 2} eV", "energy (eV)", [-2, -1]),
        (lambda index: f"{410 + 9 * index}", "channel", [410, 419]),
        (lambda index: f"CD{index + 3}", "channel", [0, 1]),
        (lambda index: f"{500 + index % 4} nm", "channel", [0, 1]),
        (lambda index: f"{500 + index} {'nm' if index else 'Cy'}", "channel", [0, 1]),
        (lambda index: "", "channel", [0, 1]),
    ],
)
def test_channel_names_give_the_x_axis_if_they_form_a_scale(name, label, first_two):
    stack = replace(make_stack("CYX", C=8), channels=tuple(map(name, range(8))))
    coordinates = find_coordinates(stack, 0)
    assert (coordinates.label, list(coordinates.values[:2])) == (label, first_two)


def test_an_axis_without_a_slider_is_not_plotted():
    assert find_spectrum_axis(make_stack("YXC", C=8)) is None
    assert find_trace_axis(make_stack("YXT", T=8)) is None


def test_the_noise_widget_gives_the_range_of_many_channels(make, settle):
    viewer = ViewerModel()
    add(viewer, make_stack("CYX", C=12))
    widget = make(NoiseWidget, viewer)
    widget.measure()
    settle(widget)
    sigmas = widget.mad.sigmas
    assert widget.mad_text.text() == f"Wavelet MAD σ = {min(sigmas):.3g} to {max(sigmas):.3g} in 12 channels."
    assert widget.table.columnCount() == 12


def test_a_warning_for_each_channel_does_not_flood_the_window(train, settle):
    earlier = len(notification_manager.records)
    train.runner.start(Notice(f"Channel {index} is odd.", warning=True) for index in range(100))
    settle(train)
    train.runner.keep_only_warnings()
    *shown, count = train.runner.status.text().splitlines()
    assert len(shown) == len(notification_manager.records) - earlier == MAX_SHOWN_WARNINGS
    assert "100 warnings" in count
