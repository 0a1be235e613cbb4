import json
import re
import shlex

import numpy as np
import pytest
import tifffile
from napari.components import ViewerModel
from napari.layers._source import layer_source
from npe2 import PluginManager
from scenes import blobs, rmse, white
from script import run

import napari_esure as ne
from napari_esure.plugin import files
from napari_esure.plugin.denoise_widget import DenoiseWidget
from napari_esure.plugin.grouping import find_composite
from napari_esure.plugin.session import Session
from napari_esure.plugin.snapshot import Snapshot

CLEAN = np.stack([[100 * blobs((48, 56), seed), 5000 * blobs((48, 56), seed + 9)] for seed in range(2)])
NOISY = white(CLEAN, np.array([10, 500])[:, None, None]).astype(np.float32)
SCALE, COLOURS = {"Z": 2, "Y": 0.5, "X": 0.5}, ("#00ffff", "#ff8000")


@pytest.fixture
def path(tmp_path):
    stack = ne.Stack(NOISY, "ZCYX", SCALE, ("GFP", "RFP"), extras={"colours": COLOURS})
    ne.write_stack(tmp_path / "in.ome.tif", stack)
    return tmp_path / "in.ome.tif"


@pytest.fixture
def done(make, settle, path):
    viewer = ViewerModel()
    viewer.add_points()  # so that the channels do not begin the list
    widget = make(DenoiseWidget, viewer, steps=1)
    for action in (lambda: widget.opener.open(path), widget.start):
        action()
        settle(widget)
    return widget


def cells(viewer):
    grid, layers = viewer.canvas.grid, viewer.layers
    return [[layers[at].name for at in indices if layers[at].visible] for _, indices in grid.iter_viewboxes(layers)]


def test_a_file_opens_with_its_channels_names_colours_and_contrasts(path):
    (gfp, first, _), (rfp, second, _) = files.read_layers(str(path))
    np.testing.assert_array_equal(np.stack([gfp, rfp], 1), NOISY)
    assert [(look["name"], look["colormap"]) for look in (first, second)] == [("GFP", "cyan"), ("RFP", "#ff8000")]
    assert 30 * first["contrast_limits"][1] < second["contrast_limits"][1]
    assert (first["scale"], first["blending"]) == ([2, 0.5, 0.5], "additive")


def test_an_axis_that_is_only_guessed_to_be_channels_stays_a_slider(tmp_path):
    np.save(tmp_path / "a.npy", NOISY)
    assert len(files.read_layers(str(tmp_path / "a.npy"))) == 1


def test_composite_is_compared_with_composite(done, settle):
    viewer, before, after = done.viewer, ["GFP", "RFP"], ["GFP denoised", "RFP denoised"]
    assert cells(viewer) == [before, after]
    assert [line[:3] for line in done.verdict.text().splitlines()] == before
    for shown in (before, after):
        done.comparison.flip()
        assert cells(viewer) == [shown]
    for number, name in enumerate(before):
        original, result = viewer.layers[name], viewer.layers[f"{name} denoised"]
        assert (result.colormap, result.contrast_limits) == (original.colormap, original.contrast_limits)
        assert rmse(result.data, CLEAN[:, number]) < 0.5 * rmse(original.data, CLEAN[:, number])
    done.show_error_map()
    settle(done)
    assert cells(viewer) == [before, ["GFP error", "RFP error"]]
    for layer in viewer.layers[-2:]:
        assert layer.contrast_limits[0] < np.median(layer.data) < layer.contrast_limits[1] < 1.01 * layer.data.max()


def test_all_channels_are_saved_as_one_file_at_the_strength_that_is_shown(done, settle, tmp_path):
    full = np.stack([layer.data for layer in done.viewer.layers[-2:]], 1)
    done.slider.setValue(40)
    np.testing.assert_allclose(done.viewer.layers[-1].data, 0.4 * full[:, 1] + 0.6 * NOISY[:, 1], rtol=1e-5, atol=0.01)
    assert "GFP: noise fell from" in done.verdict.text()
    assert float(done.verdict.text().split("about ")[1].split(",")[0]) == pytest.approx(6.3, abs=0.6)
    done.save_result_button.save(tmp_path / "out.tif")
    settle(done)
    saved = ne.open_stack(tmp_path / "out.tif")
    assert (saved.axes, saved.scale, saved.channels) == ("ZCYX", SCALE, ("GFP", "RFP"))
    assert saved.extras["colours"] == COLOURS
    np.testing.assert_allclose(saved.data[:], 0.4 * full + 0.6 * NOISY, rtol=1e-5, atol=0.01)
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert '"strength": 0.4' in json.dumps(file.imagej_metadata, default=str).replace("\\", "")
    assert run(*shlex.split(done.session.to_command(done.strength))[1:]).exit_code == 0
    np.testing.assert_allclose(tifffile.imread(tmp_path / "in_denoised.tif"), saved.data[:], rtol=1e-4, atol=0.05)
    done.slider.setValue(100)
    np.testing.assert_array_equal(done.viewer.layers[-1].data, full[:, 1])


def test_one_channel_can_be_done_and_saved_alone(make, settle, path, tmp_path):
    widget = make(DenoiseWidget, ViewerModel(), steps=1)
    widget.all_channels.setChecked(False)
    for action in (
        lambda: widget.opener.open(path),
        widget.start,
        lambda: widget.save_result_button.save(tmp_path / "one.ome.tif"),
    ):
        action()
        settle(widget)
    saved = ne.open_stack(tmp_path / "one.ome.tif")
    assert (saved.axes, saved.extras["colours"]) == ("ZYX", COLOURS[1:])
    assert rmse(saved.data[:], CLEAN[:, 1]) < 250


def test_channels_that_napari_split_belong_together_and_other_layers_do_not(tmp_path):
    viewer = ViewerModel()
    alone = viewer.add_image(NOISY[:, 0])
    first, second = (viewer.add_image(NOISY, channel_axis=1) for _ in range(2))
    found = [find_composite(layer, viewer.layers) for layer in (alone, first[1], second[0])]
    assert found == [[alone], first, second]
    files.write_layers(str(tmp_path / "a.tif"), [layer.as_layer_data_tuple() for layer in first])
    np.testing.assert_array_equal(ne.open_stack(tmp_path / "a.tif").data[:], NOISY)


def test_a_file_that_napari_opened_flat_is_reopened_as_a_composite(make, settle, path):
    viewer = ViewerModel()
    with layer_source(path=str(path)):
        viewer.add_image(NOISY)
    widget = make(DenoiseWidget, viewer)
    widget.reopen_button.click()
    settle(widget)
    assert ([layer.name for layer in viewer.layers], widget.reopen_button.isHidden()) == (["GFP", "RFP"], True)


def test_a_dropped_file_is_denoised_channel_by_channel_without_reopening(make, settle, path, tmp_path):
    PluginManager.instance().discover()
    viewer = ViewerModel()
    viewer.open(str(path), plugin="napari")
    widget = make(DenoiseWidget, viewer, steps=1)
    for action in (widget.start, lambda: widget.save_result_button.save(tmp_path / "out.ome.tif")):
        action()
        settle(widget)
    assert [line.split(":")[0] for line in widget.verdict.text().splitlines()] == ["GFP", "RFP"]
    saved = ne.open_stack(tmp_path / "out.ome.tif")
    assert (saved.axes, saved.channels, saved.scale) == ("ZCYX", ("GFP", "RFP"), SCALE)


def test_channels_that_are_stored_pixel_by_pixel_can_be_reopened(make, settle, tmp_path):
    pixels = np.moveaxis(NOISY[0], 0, -1)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", planarconfig="contig")
    viewer = ViewerModel()
    with layer_source(path=str(tmp_path / "a.tif")):
        viewer.add_image(pixels)
    widget = make(DenoiseWidget, viewer)
    assert not widget.reopen_button.isHidden()
    widget.reopen_button.click()
    settle(widget)
    assert [layer.data.shape for layer in viewer.layers] == [(48, 56), (48, 56)]


@pytest.mark.parametrize(("name", "is_dropped"), [("a.tif", True), ("a.ome.tif", False), ("a.ome.zarr", False)])
def test_a_reopened_result_states_its_strength(done, qtbot, settle, tmp_path, name, is_dropped):
    done.slider.setValue(70)
    done.save_result_button.save(tmp_path / name)
    settle(done)
    assert done.origin.isHidden()
    if is_dropped:
        PluginManager.instance().discover()
        done.viewer.open(str(tmp_path / name), plugin="napari")
    else:
        done.opener.open(tmp_path / name)
    qtbot.waitUntil(lambda: done.origin.text() == "A result of “in”, denoised at a strength of 70%.")
    done.source.choose(done.viewer.layers["GFP"])
    assert done.origin.isHidden()


def test_the_legend_names_each_curve_in_its_colour(done, qtbot):
    done.viewer.layers["RFP"].name = "<b>RFP"
    done.profile.line_button.click()
    done.viewer.layers[-1].add_lines([[20, 2], [20, 44]])
    qtbot.waitUntil(lambda: done.profile.curves is not None)
    entries = re.findall(r'color: (#\w+)">(.)+</span> ([^<]+)', done.profile.legend.text().replace("&nbsp;", "\n"))
    assert entries == [
        (COLOURS[0], "─", "GFP"),
        (COLOURS[1], "─", "&lt;b&gt;RFP"),
        (COLOURS[0], "━", "GFP denoised"),
        (COLOURS[1], "━", "RFP denoised"),
    ]


def test_channels_keep_their_names_in_any_order_and_a_part_of_a_file_is_not_that_file(path, tmp_path):
    ne.write_stack(tmp_path / "in.zarr", ne.open_stack(path))
    viewer = ViewerModel()
    layers = [viewer.add_image(data, **look) for data, look, _ in files.read_layers(str(tmp_path / "in.zarr"))]
    files.write_layers(str(tmp_path / "out.zarr"), [layer.as_layer_data_tuple() for layer in layers[::-1]])
    saved = ne.open_stack(tmp_path / "out.zarr")
    assert (saved.channels, saved.extras["colours"]) == (("RFP", "GFP"), COLOURS[::-1])
    assert "in.zarr" not in Session([Snapshot.from_layer(layers[1])], ne.Settings()).to_command()


def test_a_projection_and_a_mask_are_no_channels(path):
    viewer = ViewerModel()
    layers = [viewer.add_image(data, **look) for data, look, _ in files.read_layers(str(path))]
    flat = [viewer.add_image(layer.data.max(0), metadata=layer.metadata) for layer in layers]
    viewer.add_image(flat[1].data > 100, colormap="red", blending="additive")
    assert find_composite(flat[1], viewer.layers) == flat[1:]


def test_an_image_that_is_added_during_a_comparison_is_shown_alone(done, qtbot):
    shapes = done.viewer.add_shapes(name="mine")
    done.comparison.show_side_by_side()
    done.viewer.add_image(NOISY[:, 0], name="other")
    qtbot.waitUntil(lambda: cells(done.viewer) == [[shapes.name, "other"]])


def test_a_saved_result_opens_alone_under_its_file_s_name(done, settle, tmp_path):
    for action in (done.save_result_button.save, done.opener.open):
        action(tmp_path / "kept.tif")
        settle(done)
    assert cells(done.viewer) == [["GFP (kept)", "RFP (kept)"]]
    assert done.all_channels.snapshot_image(done.source.layer).to_stack().channels == ("GFP", "RFP")
    assert done.heading.text() == "Result for “in”"
    assert "bold" in done.heading.styleSheet()


def test_a_result_that_was_deleted_has_no_verdict_and_is_not_saved(done):
    done.viewer.layers.pop()
    assert done.save_result_button.isEnabled()
    done.viewer.layers.pop()
    assert not done.save_result_button.isEnabled()
    assert done.check_group.isHidden()


def test_a_map_is_named_by_its_strength_and_stays_out_of_the_user_s_layout(done, settle):
    done.slider.setValue(60)
    done.show_error_map()
    settle(done)
    assert (layer := done.viewer.layers["GFP error at 60%"]).visible
    done.comparison.restore_layout()
    assert not layer.visible


def test_a_single_channel_opens_in_its_colour(tmp_path):
    ne.write_stack(tmp_path / "a.ome.tif", ne.Stack(NOISY[:, 0], "TYX", extras={"colours": ("#00ff00",)}))
    assert files.read_layers(str(tmp_path / "a.ome.tif"))[0][1]["colormap"] == "green"
