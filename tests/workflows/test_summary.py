"""The summary.csv and summary.html of a batch, through the script."""

import csv
import gc
import json
import re
import shutil
from pathlib import Path

import lxml.html
import numpy as np
import pytest
import tifffile
from scenes import blobs, camera, gaussian_psf, spots, white
from script import run

import napari_esure as ne
from napari_esure.data.stack import Stack
from napari_esure.events import run_task
from napari_esure.io import guard
from napari_esure.io.guard import Guard
from napari_esure.workflows import apply_options, journal, recipe
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.folder import Folder
from napari_esure.workflows.sources import ReadOptions
from napari_esure.workflows.summary import writing
from napari_esure.workflows.summary.records import RESULT_SUFFIX

SHAPE = (64, 64)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def apply(model_path):
    return lambda *words: run("apply", model_path, "--passes", 1, *words)


def make_field(seed=0, photons=60):
    return np.minimum(camera(3 + photons * blobs(SHAPE, seed), seed=seed).round(), 1023).astype(np.uint16)


def put(name, seed=0, photons=60):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(name, make_field(seed, photons))


def put_plate():
    for seed in range(4):
        put(f"in/field{9 + seed}.tif", seed)
    put("in/x_empty.tif", photons=0)
    put("in/y_saturated.tif", photons=900)
    put("in/z_dim.tif", photons=8)


def read_table(path="out/summary.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def list_files(path="out/summary.csv"):
    return [row["file"] for row in read_table(path)]


def read_page():
    return lxml.html.fromstring(Path("out/summary.html").read_bytes())


def test_a_plate_names_its_empty_saturated_and_dim_fields_first(apply):
    put_plate()
    done = apply("in", "-o", "out")
    rows = read_table()
    assert [(row["file"], row["flags"].split("; ")[0]) for row in rows] == [
        ("x_empty.tif", "empty"),
        ("y_saturated.tif", "saturated"),
        ("z_dim.tif", "unlike the rest"),
        *((f"field{number}.tif", "") for number in range(9, 13)),
    ]
    assert all(name in done.stdout for name in ("Check 3 of 7", "x_empty.tif", "z_dim.tif", "summary.html"))
    assert "field9" not in done.stdout

    photons = 3 + 60 * blobs(SHAPE)
    true_error = np.sqrt(np.mean((tifffile.imread("out/field9.tif") - (2 * photons + 100)) ** 2))
    assert float(rows[3]["noise"]) == pytest.approx(np.sqrt(4 * photons.mean() + 9), rel=0.15)
    assert float(rows[3]["error"]) == pytest.approx(true_error, rel=0.5)
    assert float(rows[1]["saturated_fraction"]) == pytest.approx(np.mean(make_field(0, 900) == 1023), rel=1e-3)

    page = read_page()
    assert [name.text for name in page.find_class("name")] == list_files()
    shades = [re.search(r"\d\.\d+", image.get("style", "1.0"))[0] for image in page.iter("img")]
    assert (len(shades), float(shades[2]) < 0.6, float(shades[3]) > 0.8) == (7, True, True)


def test_a_row_has_the_reliable_amplitude(apply):
    Path("in").mkdir()
    np.save("in/a.npy", white(100 * spots((160, 160), np.random.default_rng(0).uniform(0, 160, (40, 2))), 10))
    apply("in", "-o", "out")
    [row] = read_table()
    assert (10 < float(row["spots_reliable_above"]) < 200, row["transients_reliable_above"]) == (True, "")
    assert "spots:" in read_page().text_content()


def test_json_has_the_doubtful_files_and_the_pooled_error_even_when_resumed():
    put_plate()
    words = "denoise", "in", "-o", "out", "--steps", 1, "--passes", 1, "--json"
    first, second = (json.loads(run(*words).stdout) for _ in range(2))
    assert first["doubtful"][0] == {"file": "x_empty.tif", "flags": ["empty"]}
    assert first["summary"] == {"csv": str(Path("out/summary.csv")), "html": str(Path("out/summary.html"))}
    assert first["estimated_rmse"]["value"] > 0
    assert (second["doubtful"], second["estimated_rmse"]) == (first["doubtful"], first["estimated_rmse"])


@pytest.mark.parametrize("command", ["denoise", "apply"])
def test_a_warning_and_a_correction_stay_with_their_file(model_path, command):
    put("in/a.tif")
    movie = camera(np.stack([3 + 60 * blobs(SHAPE)] * 8))
    movie[:, 20, 20] += 3000
    tifffile.imwrite("in/hot.tif", movie.astype(np.uint16), imagej=True, metadata={"axes": "TYX"})
    with tifffile.TiffWriter("in/two.tif") as file:
        file.write(make_field(1), compression="jpeg", bitspersample=12)
    words = ("denoise", "--steps", 1) if command == "denoise" else ("apply", model_path)
    run(*words, "in", "-o", "out", "--passes", 1, "--remove", "outliers")
    rows = {row["file"]: row for row in read_table()}
    assert [name for name, row in rows.items() if "JPEG" in row["warnings"]] == ["two.tif"]
    assert "warning" in rows["two.tif"]["flags"]
    assert "hot" in rows["hot.tif"]["corrections"]


def test_a_result_that_is_too_large_for_memory_gets_the_same_row(apply, monkeypatch):
    put("in/a.tif")
    apply("in", "-o", "out")
    monkeypatch.setattr(apply_options, "MAX_IN_MEMORY_VALUES", 0)
    monkeypatch.setattr("napari_esure.workflows.folder.MAX_SMALL_FILE_PIXELS", 0)
    apply("in", "-o", "streamed")
    [whole], [streamed] = read_table(), read_table("streamed/summary.csv")
    assert float(streamed["contrast"]) == pytest.approx(float(whole["contrast"]), rel=0.01)
    np.testing.assert_allclose(tifffile.imread("streamed/a.tif"), tifffile.imread("out/a.tif"), atol=0.01)


def test_a_failure_comes_first_until_its_file_is_mended_or_removed(apply):
    put("in/a.tif")
    put("other/d.tif")
    for name in ("in/b.tif", "in/c.tif"):
        Path(name).write_bytes(b"")
    done = apply("in", "-o", "out")
    assert (done.exit_code, "summary.html" in done.stderr) == (2, True)
    first = read_table()[0]
    assert (first["file"], first["flags"], "is empty" in first["reasons"]) == ("b.tif", "failed", True)

    Path("in/c.tif").unlink()
    apply("other", "-o", "out")
    assert list_files() == ["b.tif", "a.tif", "d.tif"]
    put("in/b.tif")
    apply("in", "-o", "out")
    Path("out/b.tif").unlink()
    apply("other", "-o", "out")
    assert list_files() == ["a.tif", "d.tif"]


def test_runs_that_share_a_folder_give_the_whole_table_without_stale_rows(apply):
    for seed, name in enumerate(("first/a.tif", "first/b.tif", "first/c.tif", "second/d.tif")):
        put(name, seed)
    apply("first", "-o", "out")
    Path("out/b.tif").unlink()
    put("out/c.tif")
    put("third/a.tif", photons=0)
    apply("third", "-o", "out", "--overwrite")
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    apply("second", "-o", "copy")
    assert [(row["file"], row["flags"]) for row in read_table("copy/summary.csv")] == [
        ("a.tif", "empty"),
        ("d.tif", ""),
    ]
    assert [path.name for path in sorted(Path("copy").glob("summary*"))] == ["summary.csv", "summary.html"]


def test_a_run_that_ends_while_another_summarises_is_not_left_out(apply, monkeypatch):
    put("first/a.tif")
    put("second/b.tif", seed=1)
    write_page = writing.write_page

    def write_after_the_other_run(*arguments):
        monkeypatch.setattr(writing, "write_page", write_page)
        apply("second", "-o", "out")
        write_page(*arguments)

    monkeypatch.setattr(writing, "write_page", write_after_the_other_run)
    apply("first", "-o", "out")
    assert list_files() == [name.text for name in read_page().find_class("name")] == ["a.tif", "b.tif"]


def test_no_result_takes_its_name_before_its_row_is_kept(apply, monkeypatch):
    put("in/a.tif")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(recipe, "describe_outcome", interrupt)
    assert apply("in", "-o", "out").exit_code == 130
    assert [path.name for path in Path("out").iterdir()] == [journal.NAME]


def test_a_result_without_figures_still_has_a_row(apply):
    put("in/a.tif")
    apply("in", "-o", "out")
    next(Path("out", journal.NAME).glob(f"*{RESULT_SUFFIX}")).unlink()
    put("in/b.tif", seed=1)
    apply("in", "-o", "out")
    assert [(row["file"], row["flags"]) for row in read_table()] == [("a.tif", "not checked"), ("b.tif", "")]


def test_names_stay_text(apply):
    names = ["=1+1.tif", "@a, b.tif", "&lt;µ {{ 7 }}.tif"]
    for seed, name in enumerate(names):
        put(f"in/{name}", seed)
    channels = ("-2+3", "<script>alert(1)</script>")
    ne.write_stack("in/c.ome.tif", Stack(np.stack([make_field(), make_field(1)]), "CYX", channels=channels))
    apply("in", "-o", "out")
    assert set(list_files()) == {"'=1+1.tif", "'@a, b.tif", names[2], "c.ome.tif"}
    assert {row["channel"] for row in read_table()} == {"", "'-2+3", channels[1]}
    page = read_page()
    assert {name.text for name in page.find_class("name")} == {*names, "c.ome.tif"}
    assert (list(page.iter("script")), channels[1] in page.text_content()) == ([], True)


def test_a_summary_of_the_users_or_one_that_was_edited_is_kept(apply):
    put("in/a.tif")
    Path("out").mkdir()
    Path("out/summary.csv").write_text("mine")
    assert "summary.2.csv" in apply("in", "-o", "out").stderr
    edited = Path("out/summary.html").read_text("utf-8") + "a note"
    Path("out/summary.html").write_text(edited, "utf-8")
    put("in/b.tif", seed=1)
    assert "summary.2.html" in apply("in", "-o", "out").stdout
    assert (Path("out/summary.csv").read_text(), Path("out/summary.html").read_text("utf-8")) == ("mine", edited)
    assert list_files("out/summary.2.csv") == ["a.tif", "b.tif"]


def test_a_summary_never_replaces_another_file_of_the_run():
    put("in/a.tif")
    Path("out").mkdir()
    run("denoise", "in", "-o", "out", "--steps", 1, "--passes", 1, "--save-model", "out/summary.csv", "--overwrite")
    assert list_files("out/summary.2.csv") == ["a.tif"]
    ne.Denoiser.load("out/summary.csv")


def test_a_locked_summary_costs_only_a_warning(apply, monkeypatch):
    put("in/a.tif")
    rename = guard._rename

    def refuse_the_table(source, target):
        if target.name == "summary.csv":
            raise PermissionError(13, "Access is denied")
        rename(source, target)

    monkeypatch.setattr(guard, "_rename", refuse_the_table)
    done = apply("in", "-o", "out")
    assert (done.exit_code, "not up to date" in done.stderr, Path("out/a.tif").exists()) == (0, True, True)


def test_each_position_has_a_row(apply):
    Path("in/day1").mkdir(parents=True)
    with tifffile.TiffWriter("in/day1/a.ome.tif") as file:
        for name, photons in (("left", 60), ("right", 0)):
            file.write(make_field(photons=photons), metadata={"Name": name})
    for _ in range(2):
        apply("in", "-o", "out", "--recursive")
        assert [(row["file"], row["result"], row["flags"]) for row in read_table()] == [
            ("day1/a.ome.tif [right]", "day1/a.ome.tif", "empty"),
            ("day1/a.ome.tif [left]", "day1/a.ome.tif", ""),
        ]

    for name in ("one.ome.tif", "two.ome.tif"):
        apply("in/day1/a.ome.tif", "--image", "all", "-o", name)
    assert [row["result"] for row in read_table("two.ome.tif.summary.csv")] == ["two.ome.tif"] * 2


def test_reconstructions_have_their_warnings_and_no_figures():
    put("in/a.tif")
    put("in/b.tif", photons=900)
    np.save("psf.npy", gaussian_psf((1, 1)))
    run("reconstruct", "in", "-o", "out", "--psf", "psf.npy", "--steps", 1, "--iterations", 2)
    rows = {row["file"]: row for row in read_table()}
    assert ["saturated" in rows[name]["warnings"] for name in ("a.tif", "b.tif")] == [False, True]
    assert rows["a.tif"]["noise"] == ""


def test_a_finished_batch_holds_no_image(denoiser):
    for seed in range(3):
        Path("in").mkdir(exist_ok=True)
        np.save(f"in/finished{seed}.npy", white(100 * blobs(SHAPE), 10, seed))
    folder = Folder(Path("out"), ReadOptions(), ApplyOptions(), Guard())
    run_task(folder.list_inputs([Path("in")]))
    run_task(folder.restore(denoiser), lambda _: None)
    gc.collect()
    assert len(folder.summary.rows) == 3
    assert not [each for each in gc.get_objects() if type(each) is Stack and each.name.startswith("finished")]
