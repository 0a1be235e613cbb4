import numpy as np
import pandas as pd
import pytest
from napari.components import ViewerModel
from scenes import blobs, squares, white

import napari_esure as ne
from napari_esure.plugin import dialogs
from napari_esure.plugin.channels import as_channel_layers
from napari_esure.plugin.measure_widget import MeasureWidget

CLEAN = 100 + 100 * blobs((64, 64))
RAW = white(CLEAN, 10)
LABELS = 10 * squares((64, 64), 32)


@pytest.fixture
def viewer():
    viewer = ViewerModel()
    viewer.add_image(RAW, name="cells")
    viewer.add_image(CLEAN - 5 * (LABELS == 20), name="cells denoised")
    viewer.add_image(RAW - CLEAN, name="cells residual")
    return viewer


@pytest.fixture
def measure(make, settle):
    def measure(viewer, widget=None):
        widget = widget or make(MeasureWidget, viewer)
        widget.measure()
        settle(widget)
        return widget

    return measure


def test_labels_are_measured_on_the_pair_and_saved(viewer, measure, settle, tmp_path, monkeypatch):
    layer = viewer.add_labels(LABELS)
    widget = measure(viewer)
    assert (widget.source.layer.name, widget.result.layer.name) == ("cells", "cells denoised")
    assert layer.features["index"].tolist() == [10, 20, 30, 40]
    assert layer.features["raw_mean"][1] == pytest.approx(RAW[:32, 32:].mean())
    assert layer.features["disagreements"].tolist() == [0, 1, 0, 0]

    widget.only_disagreeing.setChecked(True)
    model = widget.table.model()
    assert (model.rowCount(), model.data(model.index(0, 0))) == (1, "20")
    widget.table.clicked.emit(model.index(0, 0))
    assert layer.selected_label == 20

    monkeypatch.setattr(dialogs, "ask_to_save", lambda *_: tmp_path / "cells.csv")
    widget.save_button.click()
    settle(widget)
    saved = pd.read_csv(tmp_path / "cells.csv")
    assert saved["raw_mean"].tolist() == pytest.approx(layer.features["raw_mean"].tolist())


def test_the_users_own_features_are_kept(viewer, measure):
    features = {"index": [40, 7], "kind": ["big", "gone"], "raw_mean": [1.0, 2.0], "track": [2**60 + 1, 5]}
    layer = viewer.add_labels(LABELS, features=features)
    widget = measure(viewer)
    columns = list(layer.features.columns)
    assert layer.features[list(features)][:2].to_dict("list") == features
    assert layer.features["raw_mean (measured)"][0] == pytest.approx(RAW[32:, 32:].mean())
    measure(viewer, widget)
    assert list(layer.features.columns) == columns


def test_features_without_an_index_stay_with_their_labels(viewer, measure):
    layer = viewer.add_labels(LABELS // 10, features={"kind": ["none", "first"]})
    measure(viewer)
    assert layer.features.set_index("index")["kind"][1] == "first"
    assert layer.features.set_index("index")["raw_mean"][1] == pytest.approx(RAW[:32, :32].mean())


def test_overlapping_shapes_are_each_measured_whole(viewer, measure):
    corners = [[[9.5, 9.5], [29.5, 29.5]], [[0, 0], [9, 9]], [[19.5, 19.5], [39.5, 39.5]]]
    layer = viewer.add_shapes(corners, shape_type=["rectangle", "line", "rectangle"], features={"name": list("abc")})
    measure(viewer)
    expected = [RAW[10:30, 10:30].mean(), np.nan, RAW[20:40, 20:40].mean()]
    assert layer.features["raw_mean"].tolist() == pytest.approx(expected, nan_ok=True)
    assert layer.features["name"].tolist() == list("abc")


def test_a_composite_movie_with_labels_painted_on_one_frame(measure, make):
    clean = np.broadcast_to(CLEAN, (4, 2, 64, 64))
    raw = white(clean, 10)
    viewer = ViewerModel()
    widget = make(MeasureWidget, viewer)
    for data, suffix in ((raw, ""), (clean, " denoised")):
        stack = ne.Stack(data, "TCYX", {"T": 0.5}, ("DAPI" + suffix, "GFP" + suffix))
        for pixels, keywords, _ in as_channel_layers(stack):
            viewer.add_image(pixels, **keywords)
    painted = np.zeros((4, 64, 64), int)
    painted[2, :8, :8] = 3
    layer = viewer.add_labels(painted, scale=(0.5, 1, 1), units=viewer.layers[0].units)
    viewer.dims.set_current_step(0, 2)
    assert measure(viewer, widget).measured.table["t"].tolist() == [2, 2]

    widget.one_plane.setChecked(True)
    assert measure(viewer, widget).measured.table["t"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert layer.features["GFP raw_mean"].tolist() == pytest.approx([raw[:, 1, :8, :8].mean()])
    assert layer.features["GFP raw_standard_error"].tolist() == pytest.approx([10 / 16], rel=0.1)
    widget.table.picked.emit(7)
    assert viewer.dims.current_step[0] == 3


def test_what_is_missing_is_named(viewer, measure, errors):
    measure(viewer)
    assert "Add a Labels or a Shapes layer" in errors()[0]
