import csv
import json

import h5py
import numpy as np
import pytest
from scenes import blobs, moving, squares, white
from script import run, visible

import napari_esure as ne

CLEAN = np.stack([100 + 100 * blobs((64, 64), seed) for seed in (0, 1)])
RAW = white(CLEAN, 10).astype(np.float32)
WORDS = "measure", "raw.tif", "result.tif", "--labels", "masks.png"


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ne.write_stack("raw.tif", ne.Stack(RAW, "CYX", channels=("=1+1", "β-actin")))
    ne.write_stack("result.tif", ne.Stack(CLEAN.astype(np.float32), "CYX"))
    ne.write_stack("masks.png", ne.Stack(1000 * squares((64, 64), 32).astype(np.uint16), "YX"))


def test_the_script_writes_what_the_library_returns(tmp_path):
    printed = json.loads(run(*WORDS, "-o", "cells.csv", "--json").stdout)
    assert (printed["outputs"], printed["regions"], printed["rows"]) == (["cells.csv"], 4, 8)
    rows = read_rows(tmp_path / "cells.csv")
    table = ne.measure("raw.tif", "result.tif", "masks.png")
    assert list(rows[0]) == list(table)
    assert [row["channel_name"] for row in rows[::4]] == ["'=1+1", "β-actin"]
    assert [row["label"] for row in rows[:2]] == ["1000", "2000"]
    for name in ("raw_mean", "raw_standard_error", "restored_mean"):
        assert [float(row[name]) for row in rows] == table[name].tolist()


def test_a_table_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "cells.csv").write_text("mine")
    assert "--overwrite" in run(*WORDS, "-o", "cells.csv").stderr
    assert ".csv" in run(*WORDS, "-o", "raw.tif", "--overwrite").stderr
    assert run(*WORDS, "-o", "cells.csv", "--overwrite", "--sigma", 8).exit_code == 0
    assert float(read_rows(tmp_path / "cells.csv")[0]["raw_standard_error"]) == pytest.approx(8 / 32)


def test_a_failure_leaves_no_file(tmp_path):
    outcome = run("measure", "result.tif", "raw.tif", "--labels", "masks.png", "-o", "cells.csv")
    assert (outcome.exit_code, "swapped" in outcome.stderr) == (2, True)
    assert visible(tmp_path) == ["masks.png", "raw.tif", "result.tif"]


def test_a_result_that_was_registered_is_recognised(tmp_path, model_path):
    shifts = np.random.default_rng(0).uniform(-4, 4, (8, 2))
    np.save("movie.npy", white(moving(100 * blobs((96, 96), width=3), shifts, 64), 10))
    np.save("labels.npy", np.pad(squares((48, 48), 8), 8))
    run("apply", model_path, "movie.npy", "-o", "steady.npy", "--axes", "TYX", "--register", "--passes", 1)
    outcome = run("measure", "movie.npy", "steady.npy", "--labels", "labels.npy", "--axes", "TYX", "-o", "cells.csv")
    assert "follow the motion" in outcome.stderr
    assert np.mean([row["disagrees"] == "True" for row in read_rows(tmp_path / "cells.csv")]) < 0.02


def test_a_result_may_lack_axes_of_length_one(tmp_path):
    np.save("raw.npy", RAW[None, :, None])
    words = "measure", "raw.npy", "result.tif", "--labels", "masks.png", "--axes", "TCZYX", "-o", "cells.csv"
    assert run(*words).exit_code == 0
    assert float(read_rows(tmp_path / "cells.csv")[-1]["restored_mean"]) == pytest.approx(CLEAN[1, 32:, 32:].mean())


def test_labels_in_a_file_of_several_images_must_be_chosen(tmp_path):
    with h5py.File("both.h5", "w") as file:
        file["raw"] = RAW.astype(np.uint16)
        file["label"] = squares((64, 64), 32)
    words = "measure", "raw.tif", "result.tif", "--labels", "both.h5", "-o", "cells.csv"
    assert "--labels-image" in run(*words).stderr
    assert "4 regions" in run(*words, "--labels-image", "label").stdout
