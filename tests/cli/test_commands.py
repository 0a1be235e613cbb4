import json
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
from plates import write_plate
from scenes import blobs, rmse, white
from scipy import ndimage
from script import run, visible

import napari_esure as ne
from napari_esure.networks.model import load_starting_model
from napari_esure.optimisation.loop import TrainingLoop
from napari_esure.training import trainer
from napari_esure.workflows.apply_options import MAX_IN_MEMORY_VALUES


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch, noisy):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("in.tif", noisy, imagej=True, resolution=(5, 5), metadata={"unit": "um"})


@pytest.fixture
def folder(tmp_path, noisy):
    (tmp_path / "many").mkdir()
    ne.write_stack("many/a.tif", ne.Stack(noisy, "YX"))
    ne.write_stack("many/b.png", ne.Stack((noisy[:70] + 100).astype(np.uint16), "YX"))
    np.save("many/c.npy", noisy[:, :90])
    return tmp_path / "many"


def test_denoise_keeps_calibration_and_reports_its_error(clean):
    np.save("clean.npy", clean)
    answer = json.loads(
        run("denoise", "in.tif", "-o", "out.tif", "--steps", 3, "--reference", "clean.npy", "--json").stdout
    )
    assert (answer["method"], answer["steps"]) == ("esure", 3)
    assert answer["true_rmse"] == pytest.approx(rmse(tifffile.imread("out.tif"), clean), rel=1e-3)
    assert answer["estimated_rmse"]["low"] < answer["true_rmse"] < answer["estimated_rmse"]["high"] < 5
    described = json.loads(run("info", "out.tif", "--json").stdout)
    assert (described["dtype"], described["scale"], described["units"]["X"]) == ("float32", {"X": 0.2, "Y": 0.2}, "um")


def test_train_then_apply_equals_denoise():
    run("denoise", "in.tif", "-o", "direct.npy", "--steps", 2, "--sigma", 11, "--device", "cpu")
    run("train", "in.tif", "-o", "model.safetensors", "--steps", 2, "--sigma", 11, "--device", "cpu")
    run("apply", "model.safetensors", "in.tif", "-o", "applied.npy", "--device", "cpu")
    np.testing.assert_array_equal(np.load("direct.npy"), np.load("applied.npy"))


def test_what_was_found_is_said_and_shown(tmp_path, model_path, clean):
    sigmas, offsets = np.where(np.arange(128) < 64, 5.0, 15) + 0 * clean, white(0 * clean, 20, 7)
    image = white(clean, sigmas) + offsets
    image[20, 30] += 900
    for name, array in (("odd", image), ("dark", offsets), ("map", sigmas)):
        np.save(f"{name}.npy", array)
    given = "odd.npy", "--dark", "dark.npy", "--noise-map", "map.npy"
    (found,) = json.loads(run("estimate", *given, "--json").stdout)["channels"]
    assert [text.split()[0] for text in found["findings"]] == ["fixed", "hot,", "σ"]
    assert found["spectrum"]["X"] == [1] * 17
    done = run("apply", model_path, *given, "-o", "out.npy", "--report", "report.html", "--passes", 1)
    assert "1 hot, dead or struck pixel, filled" in done.stderr
    expected = ne.Denoiser.load(model_path).apply(image, dark=offsets, noise_map=sigmas, passes=1)
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=0.01)
    assert rmse(expected, clean) < 3
    assert all(text in (tmp_path / "report.html").read_text("utf-8") for text in ("σ at the mean", "pixels, enlarged"))


def test_estimate_prints_the_noise():
    (channel,) = json.loads(run("estimate", "in.tif", "--json").stdout)["channels"]
    assert (channel["model"], channel["sigma_mad"], channel["looks"]) == ("gaussian", pytest.approx(10, rel=0.05), None)


def test_the_report_is_self_contained_and_escapes_names(tmp_path, model_path, noisy):
    ne.write_stack("a&b.tif", ne.Stack(np.stack([noisy, noisy.T]), "CYX", channels=("<script>", "b")))
    done = run(
        "apply",
        model_path,
        "a&b.tif",
        "-o",
        "o.tif",
        "--passes",
        1,
        "--report",
        "r.html",
        "--residual",
        "r.npy",
        "--error-map",
        "e.npy",
    )
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "a&amp;b.tif" in page
    assert not any(text in page for text in ("<script>", "http"))
    assert "looks like noise" in done.stdout
    np.testing.assert_allclose(np.load("r.npy")[0] + tifffile.imread("o.tif")[0], noisy, atol=1e-3)
    assert 1.5 < np.load("e.npy").mean() < 4


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent.tif -o o.tif", "does not exist"),
        ("empty.tif -o o.tif", "empty"),
        ("text.tif -o o.tif", "cannot be read"),
        ("constant.npy -o o.tif", "constant"),
        ("in.tif -o o.tif --axes ZYX", "give 2 letters"),
        ("in.tif -o text.tif", "--overwrite"),
        ("in.tif -o in.tif --overwrite", "never replaced"),
        ("in.tif -o o.tif --save-model o.tif", "two outputs"),
        ("in.tif -o nowhere/o.tif", "does not exist"),
        ("in.tif -o o.png", "PNG holds"),
        ("in.tif -o o.jpg", "formats that can be written"),
        ("in.tif -o o.tif --method n2n", "--pair"),
        ("in.tif -o o.tif --pair constant.npy", "shape"),
        ("in.tif -o o.tif --repeats T", "no axis T"),
        ("in.tif -o o.tif --device tpu", "not available"),
        ("in.tif -o o.tif --time 0", "positive"),
    ],
)
def test_bad_input_is_named_before_any_training(tmp_path, monkeypatch, words, cause):
    monkeypatch.delattr(trainer.Trainer, "run")
    (tmp_path / "empty.tif").touch()
    (tmp_path / "text.tif").write_text("not an image")
    np.save("constant.npy", np.ones((30, 30)))
    before = visible(tmp_path)
    done = run("denoise", *words.split())
    assert (done.exit_code, done.stdout, visible(tmp_path)) == (2, "", before)
    assert cause in done.stderr


def test_an_interrupt_saves_the_best_model(tmp_path, monkeypatch):
    step = TrainingLoop.take_step

    def interrupted(loop):
        if loop.taken == 3:
            raise KeyboardInterrupt
        step(loop)

    monkeypatch.setattr(TrainingLoop, "take_step", interrupted)
    done = run("denoise", "in.tif", "-o", "out.tif", "--steps", 6)
    assert (done.exit_code, visible(tmp_path)) == (130, ["in.tif", "out.interrupted.safetensors"])
    assert "out.interrupted.safetensors" in done.stderr
    saved = ne.Denoiser.load("out.interrupted.safetensors", device="cpu")
    assert saved.description.steps == 3
    assert not saved.model.ends.noise.weight.equal(load_starting_model("unet", 1).ends.noise.weight)


@pytest.mark.parametrize("where", ["training.fit.read_training_planes", "training.trainer.Progress"])
def test_an_interrupt_before_the_first_check_keeps_the_old_model(tmp_path, monkeypatch, where):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"napari_esure.{where}", interrupted)
    (tmp_path / "model").write_text("old")
    assert run("train", "in.tif", "-o", "model", "--overwrite").exit_code == 130
    assert (tmp_path / "model").read_text() == "old"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
def test_termination_while_restoring_keeps_the_model_and_no_partial_file(tmp_path, noisy):
    np.save(
        "long.npy", np.stack([noisy.astype(np.int16)] * (MAX_IN_MEMORY_VALUES // noisy.size + 1))
    )  # written as it is made
    words = "denoise long.npy -o out.npy --axes QYX --steps 1 --passes 8 --device cpu"
    with subprocess.Popen([sys.executable, "-m", "napari_esure", *words.split()]) as process:
        before = set()
        while process.poll() is None and not before & (now := set(tmp_path.glob(".*.partial"))):  # one that lasts
            before = now
            time.sleep(0.05)
        process.terminate()
    assert (process.returncode, visible(tmp_path)) == (130, ["in.tif", "long.npy", "out.interrupted.safetensors"])


def test_a_batch_names_its_job_also_when_it_resumes(tmp_path, clean, model_path):
    (tmp_path / "radar").mkdir()
    np.save("radar/a.npy", (clean + 10) * np.random.default_rng(0).gamma(1, 1, clean.shape))
    for _ in range(2):
        done = run("apply", model_path, "radar", "-o", "out", "--noise", "speckle", "--json")
        assert json.loads(done.stdout)["job"] == "despeckled"


def test_a_batch_goes_past_a_bad_file_and_resumes(tmp_path, folder, monkeypatch):
    (folder / "bad.tif").write_text("not an image")
    words = "denoise", folder, "-o", "out", "--steps", 2, "--passes", 1
    done = run(*words)
    assert done.exit_code == 2
    assert "1 failed:\n  bad.tif" in done.stderr
    assert visible(tmp_path / "out") == ["a.tif", "b.tif", "c.npy", "model.safetensors"]
    kept, lost = (tmp_path / "out/a.tif").stat().st_mtime_ns, np.load("out/c.npy")
    (tmp_path / "out/c.npy").unlink()
    (folder / "bad.tif").unlink()
    monkeypatch.delattr(trainer.Trainer, "run")
    assert run(*words).exit_code == 0
    assert (tmp_path / "out/a.tif").stat().st_mtime_ns == kept
    np.testing.assert_array_equal(np.load("out/c.npy"), lost)
    assert "other settings" in run(*words, "--seed", 5).stderr


def test_the_same_type_keeps_every_name(tmp_path, folder, model_path):
    assert run("apply", model_path, folder, "-o", "out", "--dtype", "same", "--passes", 1).exit_code == 0
    assert visible(tmp_path / "out") == visible(folder)
    assert ne.open_stack("out/b.png").dtype == np.uint16
    assert "never replaced" in run("apply", model_path, folder, "-o", folder, "--overwrite").stderr


def test_a_batch_never_replaces_its_second_exposures(tmp_path, folder):
    shutil.copytree(folder, "second")
    assert "never replaced" in run("denoise", folder, "--pair", "second", "-o", "second", "--overwrite").stderr


def test_nodata_is_no_intensity(model_path, noisy, clean):
    holed = noisy.copy()
    holed[50, 50] = holed[80:83, 20:23] = -9999
    tifffile.imwrite("map.tif", holed, extratags=[(42113, 2, 0, "-9999", True)])
    run("apply", model_path, "map.tif", "-o", "out.tif", "--passes", 1)
    np.testing.assert_allclose(tifffile.imread("out.tif"), np.where(holed == -9999, -9999, clean), atol=20)


def test_merging_keeps_the_stored_type(noisy, clean):
    for name, image in (("a.npy", noisy), ("b.npy", white(clean, 10, 2))):
        np.save(name, (image + 100).astype(np.uint16))
    run("denoise", "a.npy", "--pair", "b.npy", "--merge", "--dtype", "same", "-o", "out.png", "--steps", 1)
    assert ne.open_stack("out.png").dtype == np.uint16


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_odd_names_and_a_windows_code_page_give_no_traceback(tmp_path):
    name = os.fsdecode(b"[/b]caf\xe9 {0}".replace(b"/", b""))
    shutil.copy("in.tif", f"{name}.tif")
    words = ["denoise", f"{name}.tif", "-o", f"{name}.ome.tif", "--report", f"{name}.html", "--save-model", name]
    for line in (["estimate", "in.tif"], ["denoise", "--help"], [*words, "--steps", "1"]):
        code_page = os.environ | {"PYTHONIOENCODING": "cp1252"}
        subprocess.run([sys.executable, "-m", "napari_esure", *line], env=code_page, check=True, capture_output=True)
    assert (ne.open_stack(f"{name}.ome.tif").scale["X"], ne.Denoiser.load(name).description.steps) == (0.2, 1)


def test_the_report_says_where_training_started(tmp_path):
    run("train", "in.tif", "-o", "first", "--steps", 1, "--network", "dncnn", "--batch", 1)
    words = "--start-from", "first", "--steps", 1, "--batch", 1, "--passes", 1, "--report", "r.html"
    run("denoise", "in.tif", "-o", "out.tif", *words)
    methods = (tmp_path / "r.html").read_text("utf-8").partition("methods section")[2]
    assert ["DnCNN" in methods, "an earlier model" in methods, "unet" in methods] == [True, True, False]


def test_reconstruct_reads_a_boolean_mask(clean):
    np.save("k.npy", np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(white(clean, 5)), norm="ortho")))
    np.save("mask.npy", np.ones(clean.shape, bool))
    assert run("reconstruct", "k.npy", "-o", "x.npy", "--mask", "mask.npy", "--steps", 2).exit_code == 0
    assert rmse(np.load("x.npy"), clean) < 3


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        ("--help", "torch"),
        ("info in.tif", "torch"),
        ("denoise in.tif -o o.tif --steps 1", "qtpy"),
    ],
)
def test_commands_import_only_what_they_need(words, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "napari_esure", *words.split()]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {unwanted, "napari", "scipy.signal", "scipy.stats"}  # those two would add a second


def test_the_mad_is_shown_before_torch_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "napari_esure", "estimate", "in.tif", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    before, after = done.stderr.split("Wavelet MAD")
    assert "torch" not in before
    assert "torch" in after
    assert json.loads(done.stdout)["channels"][0]["sigma_mad"] == pytest.approx(float(after.split()[2][:-1]), rel=0.01)


def test_verbose_shows_the_decisions_on_stderr(noisy, monkeypatch):
    monkeypatch.setattr(logging, "_logRecordFactory", logging.LogRecord)  # napari's, in tests, makes numbers text
    np.save("movie.npy", white(np.stack([noisy[:48, :48]] * 4), 10))
    verbose = run("estimate", "movie.npy", "--axes", "TYX", "--json", "--verbose")
    quiet = run("estimate", "movie.npy", "--axes", "TYX", "--json")
    assert "No motion" in verbose.stderr
    assert "No motion" not in quiet.stderr
    assert verbose.stdout == quiet.stdout


def test_a_cluster_gives_the_local_result_though_a_worker_is_killed(tmp_path, folder, model_path):
    from distributed import Client

    dask = [sys.executable, "-m", "dask"]
    shared = ["--scheduler-file", "scheduler.json", "--host", "127.0.0.1", "--no-dashboard"]
    scheduler = subprocess.Popen([*dask, "scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0", *shared])
    workers = [subprocess.Popen([*dask, "worker", "--nthreads", "1", "--no-nanny", *shared]) for _ in range(2)]
    scene, shifts = 100 * blobs((800, 40), width=2), np.random.default_rng(0).normal(0, 1, (50, 2))
    movie = white(np.stack([ndimage.shift(scene, shift, mode="wrap") for shift in shifts]), 10)
    ne.write_stack("in.ome.zarr", ne.Stack(movie, "TYX"))
    write_plate(folder / "plate.ome.zarr")
    try:
        with Client(scheduler_file="scheduler.json", timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            was_busy = []

            def kill_once_a_chunk_is_written():
                while not any(tmp_path.glob(".*.partial/0/*/*/*")) and scheduler.poll() is None:
                    time.sleep(0.01)
                was_busy.append(not (tmp_path / "spread.ome.zarr").exists())
                workers[0].kill()

            threading.Thread(target=kill_once_a_chunk_is_written, daemon=True).start()
            for source, output in (("in.ome.zarr", "spread.ome.zarr"), (folder, "spread")):
                words = "apply", model_path, source, "--passes", 1, "-o"
                done = run(*words, output, "--scheduler", client.scheduler.address)
                assert done.exit_code == 0, done.stderr
                assert ("motion of" in done.stderr) == (source == "in.ome.zarr")
                assert run(*words, output.replace("spread", "local")).exit_code == 0
    finally:
        for process in (*workers, scheduler):
            process.kill()
            process.wait()
    assert was_busy == [True]
    for name in (".ome.zarr", "/a.tif", "/b.tif", "/c.npy"):
        np.testing.assert_allclose(
            *(ne.open_stack(f"{where}{name}").data[:] for where in ("spread", "local")), atol=1e-2
        )
    fields = (ne.open_stack(f"{where}/plate.ome.zarr", image="B/2/0").data[:] for where in ("spread", "local"))
    np.testing.assert_allclose(*fields, atol=1e-2)
    tables = [(tmp_path / where / "summary.csv").read_text("utf-8").splitlines() for where in ("spread", "local")]
    spread, local = ([line.split(",")[:4] for line in table] for table in tables)
    assert (spread, len(spread) > 4) == (local, True)


def test_the_strength_is_applied_and_recorded(model_path, noisy):
    np.save("a.npy", noisy)
    for name, strength in (("full.npy", 1), ("weak.tif", 0.25)):
        done = run("apply", model_path, "a.npy", "-o", name, "--passes", 1, "--strength", strength)
    np.testing.assert_allclose(tifffile.imread("weak.tif"), 0.25 * np.load("full.npy") + 0.75 * noisy, atol=1e-3)
    assert b'"strength": 0.25' in Path("weak.tif").read_bytes().translate(None, b"\0\\")
    assert "a.npy: noise fell from 10 to about 7." in done.stdout
