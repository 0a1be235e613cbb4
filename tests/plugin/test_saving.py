import numpy as np
import pytest
import tifffile
from napari.components import ViewerModel
from napari.layers import Image
from napari.layers._source import layer_source
from napari.layers.utils.stack_utils import stack_to_images
from scenes import white

import napari_esure as ne
from napari_esure.data import sample_images
from napari_esure.optimisation.loop import TrainingLoop
from napari_esure.plugin import dialogs, files, work
from napari_esure.plugin.denoise_widget import DenoiseWidget
from napari_esure.plugin.layers import as_layers
from napari_esure.plugin.snapshot import Snapshot


@pytest.mark.usefixtures("small_image")
def test_the_result_is_saved_and_compared_after_a_look_at_the_residual(viewer, train, settle, tmp_path):
    for action in (train.start, train.show_residual, train.show_error_map):
        action()
        settle(train)
    assert [layer.name for layer in viewer.layers if layer.visible] == ["noisy", "noisy error"]
    train.comparison.show_side_by_side()
    assert [layer.name for layer in viewer.layers if layer.visible] == ["noisy", "noisy denoised"]
    train.save_result_button.save(tmp_path / "a.tif")
    settle(train)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), viewer.layers["noisy denoised"].data)


def test_every_layer_of_a_run_is_saved(viewer, train, settle, clean, tmp_path, errors):
    viewer.add_image(white(clean.T, 10), name="../GFP")
    viewer.layers.select_all()
    train.denoise_selected()
    for _ in range(2):
        settle(train)
        train.save_result_button.save(tmp_path / "a.ome.tif")
    settle(train)
    for name, layer in (("noisy", "noisy denoised"), ("_GFP", "../GFP denoised")):
        np.testing.assert_array_equal(
            tifffile.imread(tmp_path / f"a_{name}_denoised.ome.tif"), viewer.layers[layer].data
        )
    assert ["exists" in message for message in errors()] == [True]


def test_no_file_that_a_run_read_is_replaced(make, settle, clean, tmp_path, errors, model_path):
    clean = clean[:48, :48]
    (folder := tmp_path / "series").mkdir()
    for seed, name in enumerate(("series/z0.npy", "series/z1.npy")):
        np.save(tmp_path / name, white(clean, 10, seed))
    np.save(tmp_path / "second.npy", white(np.stack([clean] * 2), 10, 5))
    viewer = ViewerModel()
    opened = (files.read_layers(str(path))[0] for path in (tmp_path / "second.npy", folder))
    second, _ = (viewer.add_image(data, **look) for data, look, _ in opened)
    train = make(DenoiseWidget, viewer)
    train.pair.choose(second)
    train.load_model(model_path)
    train.start()
    for save, path in (
        (train.save_result_button.save, folder / "z1.npy"),
        (train.save_result_button.save, tmp_path / "second.npy"),
        (train.save_report, folder / "z0.npy"),
        (train.save_model, model_path),
    ):
        settle(train)
        save(path)
    settle(train)
    assert ["never replaced" in message for message in errors()] == [True] * 4


def test_corrected_axes_are_saved(make, settle, clean, tmp_path):
    viewer = ViewerModel()
    viewer.add_image(white(np.stack([clean[:48, :48]] * 2), 10), axis_labels=("z", "y", "x"))
    train = make(DenoiseWidget, viewer)
    train.axes.setText("TYX")
    train.start()
    settle(train)
    train.save_result_button.save(tmp_path / "a.tif")
    settle(train)
    assert ne.open_stack(tmp_path / "a.tif").axes == "TYX"


@pytest.mark.usefixtures("small_image")
def test_the_starting_weights_are_no_model(viewer, make, settle, monkeypatch, tmp_path):
    train, step = make(DenoiseWidget, viewer, steps=1000), TrainingLoop.take_step

    def stop_early(loop):
        step(loop)
        if loop.taken == 3:
            train.runner._stop.set()

    monkeypatch.setattr(TrainingLoop, "take_step", stop_early)
    train.start()
    settle(train)
    assert not train.continue_button.isHidden()
    assert not train.save_action.isEnabled()
    assert work.just_trained.denoiser is None
    train.save_model(tmp_path / "model")
    settle(train)
    assert not list(tmp_path.iterdir())


def test_a_phase_layer_is_known_whatever_its_colours(make, settle):
    viewer = ViewerModel()
    phase, magnitude = (
        viewer.add_image(data, **look) for data, look, _ in as_layers(sample_images.make_complex_rf().noisy)
    )
    phase.colormap, magnitude.colormap, before = "gray", "twilight", (phase.data, magnitude.data)
    train = make(DenoiseWidget, viewer)
    train.decibels.click()
    settle(train)
    assert (phase.data is before[0], magnitude.data is before[1]) == (True, False)


@pytest.mark.usefixtures("small_image")
def test_a_refused_run_keeps_the_last_result(viewer, train, settle, tmp_path):
    for seed in ("0", "-1"):
        train.advanced.controls["seed"].value = seed
        train.start()
        settle(train)
    train.save_result_button.save(tmp_path / "a.npy")
    settle(train)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), viewer.layers[-1].data)


def test_the_files_of_napari_s_own_stacks_and_copies_are_inputs(tmp_path, noisy):
    for z in range(2):
        np.save(tmp_path / f"z{z}.npy", noisy)
    with layer_source(path=str(tmp_path / "z0.npy")):
        opened = Image(np.stack([noisy] * 2))
    with layer_source(parent=opened):
        duplicate = Image(opened.data.copy())
    assert {path.name for path in Snapshot.from_layer(duplicate).to_stack().inputs} == {"z0.npy", "z1.npy"}


def test_a_split_channel_keeps_its_axes_and_calibration():
    whole = ne.Stack(np.zeros((3, 2, 9, 9)), "ZCYX", {"Z": 3, "Y": 0.5, "X": 0.5})
    ((data, look, _),) = as_layers(whole)
    stack = Snapshot.from_layer(stack_to_images(Image(data, **look), 1)[0]).to_stack()
    assert (stack.axes, stack.scale) == ("ZYX", whole.scale)


TIFF, OME = "TIFF (*.tif)", "OME-TIFF (*.ome.tif)"


@pytest.mark.parametrize(
    ("answers", "saved"),
    [
        ([("a_0.5um", TIFF)], "a_0.5um.tif"),
        ([("a.npy", TIFF)], "a.npy"),
        ([("a.tif", OME)], "a.ome.tif"),
        ([("a.OME.TIF", OME)], "a.OME.TIF"),
        ([("old", TIFF), ("new", TIFF)], "new.tif"),
    ],
)
def test_the_chosen_type_gives_the_suffix_and_replaces_nothing_unasked(monkeypatch, tmp_path, answers, saved):
    (tmp_path / "old.tif").touch()
    given = ((str(tmp_path / name), kind) for name, kind in answers)
    monkeypatch.setattr(dialogs.QFileDialog, "getSaveFileName", lambda *_: next(given))
    assert dialogs.ask_to_save(None, "", "", f"{TIFF};;{OME}") == tmp_path / saved
