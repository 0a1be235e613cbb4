import hashlib
import json
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import tifffile
import zarr
from scenes import blobs, white
from script import run, visible

import napari_esure as ne
from napari_esure.analysis import noise_fit, pipeline
from napari_esure.data.channel import Channel
from napari_esure.io.guard import Guard
from napari_esure.results import restoration
from napari_esure.results.options import OutputOptions
from napari_esure.training import patches, trainer
from napari_esure.workflows import journal, recipe
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.folder import Folder
from napari_esure.workflows.sources import ReadOptions

CLEAN = 100 * blobs((48, 48)) + 100
QUICK = "--steps", 1, "--passes", 1


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def apply(model_path):
    return lambda *words: run("apply", model_path, "--passes", 1, *words)


def put(name, seed=0, dtype=np.float32):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    ne.write_stack(name, ne.Stack(white(CLEAN, 10, seed).astype(dtype), "YX"))


def stamps(folder="out"):
    return {name: Path(folder, name).stat().st_mtime_ns for name in visible(Path(folder))}


def test_a_rerun_does_only_what_is_left_wherever_the_inputs_now_are(apply):
    for name in ("a.tif", "b.npy", "c.png", "d.zarr", "e.tif"):
        put(f"in/{name}", dtype=np.uint16)
    apply("in", "-o", "out", "--dtype", "same")
    Path("out/e.tif").unlink()
    before = stamps()
    shutil.copytree("in", "moved", copy_function=shutil.copyfile)
    done = apply("moved", "-o", "out", "--dtype", "same")
    assert (done.exit_code, "4 of the results were there" in done.stderr) == (0, True)
    assert stamps().items() > before.items()


def edit_keeping_size_and_date(name):
    status = Path(name).stat()
    put(name, seed=9)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_a_chunk():
    zarr.open_array("in/b.zarr/0", mode="r+")[0, 0] = 1


CHANGES = {
    "input": lambda apply: edit_keeping_size_and_date("in/a.npy"),
    "chunk": lambda apply: edit_a_chunk(),
    "recording": lambda apply: edit_keeping_size_and_date("dark/z1.npy"),
    "result": lambda apply: edit_keeping_size_and_date("out/a.npy"),
    "options": lambda apply: apply("in", "-o", "out", "--sigma", 30, "--overwrite"),
    "single run": lambda apply: apply("in/a.npy", "-o", "out/a.npy", "--sigma", 30, "--overwrite"),
    "journal": lambda apply: [path.write_bytes(b"\0") for path in Path("out", journal.NAME).iterdir()],
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_old_result_never_passes_for_a_new_one(apply, change):
    for seed, name in enumerate(("in/a.npy", "in/b.zarr", "dark/z0.npy", "dark/z1.npy")):
        put(name, seed)
    words = "in", "-o", "out", "--noise-from", "dark"
    assert apply(*words).exit_code == 0
    CHANGES[change](apply)
    before, done = stamps(), apply(*words)
    assert (done.exit_code, "not from today's input" in done.stderr, stamps()) == (2, True, before)
    assert apply(*words, "--overwrite").exit_code == apply(*words).exit_code == 0


@pytest.mark.parametrize("changed", ["in/b.npy", "second/b.npy", "start.safetensors"])
def test_a_change_to_what_training_read_is_noticed(model_path, changed):
    for seed, name in enumerate(("in/a.npy", "in/b.npy", "second/a.npy", "second/b.npy")):
        put(name, seed)
    shutil.copy(model_path, "start.safetensors")
    words = "denoise", "in", "--pair", "second", "--start-from", "start.safetensors", "-o", "out", *QUICK
    assert run(*words).exit_code == run(*words).exit_code == 0
    if changed.endswith("npy"):
        edit_keeping_size_and_date(changed)
    else:
        shutil.copy("out/model.safetensors", changed)
    before, done = stamps(), run(*words)
    assert (done.exit_code, "--overwrite" in done.stderr, stamps()) == (2, True, before)


def test_a_changed_or_unpaired_file_fails_alone():
    for seed, name in enumerate(("in/a.npy", "in/b.npy", "second/a.npy", "second/b.npy", "second/d.npy")):
        put(name, seed)
    words = "denoise", "in", "--pair", "second", "-o", "out", *QUICK
    assert run(*words).exit_code == 0
    for name in ("in/a.npy", "in/c.npy", "in/d.npy"):
        put(name, seed=9)
    failures = run(*words).stderr.partition("2 failed:")[2]
    assert ("a.npy exists" in failures, "c.npy does not exist" in failures, "d.npy" in stamps()) == (True,) * 3


def test_batches_that_share_a_folder_each_keep_their_own_model(monkeypatch):
    put("first/a.npy")
    put("second/b.npy", seed=1)
    for name in ("first", "second"):
        assert run("denoise", name, "-o", "out", *QUICK, "--overwrite").exit_code == 0
    assert list(before := stamps()) == ["a.npy", "b.npy", "model.2.safetensors", "model.safetensors"]
    monkeypatch.delattr(trainer.Trainer, "run")
    assert "model.2.safetensors" in run("denoise", "second", "-o", "out", *QUICK).stderr
    assert stamps() == before


@pytest.mark.parametrize(
    "words",
    [
        "denoise in -o dark --noise-from dark",
        "denoise in/z0.npy -o dark/z1.npy --noise-from dark",
        "denoise in --as-stack --pair dark -o dark/z1.npy",
        "denoise in -o out --save-model dark/z1.npy --pair dark",
        "train in -o start.safetensors --start-from start.safetensors",
        "denoise in/z0.npy in/z1.npy c.zarr -o c.zarr/out",
        "reconstruct in --as-stack --psf dark -o dark/z1.npy",
    ],
)
def test_every_file_that_a_run_reads_is_an_input(model_path, words):
    for seed, name in enumerate(("in/z0.npy", "in/z1.npy", "dark/z0.npy", "dark/z1.npy", "c.zarr")):
        put(name, seed)
    shutil.copy(model_path, "start.safetensors")
    assert "never replaced" in run(*words.split(), "--steps", 1, "--overwrite").stderr


def test_the_starting_model_survives_in_the_output_folder(model_path):
    put("in/a.npy")
    Path("out").mkdir()
    shutil.copy(model_path, start := "out/model.safetensors")
    assert run("denoise", "in", "-o", "out", "--start-from", start, "--overwrite", *QUICK).exit_code == 0
    assert Path(start).read_bytes() == model_path.read_bytes()


@pytest.mark.parametrize("fault", ["complex", "broken link", "late damage", "too small for the region"])
def test_one_bad_file_stops_neither_training_nor_the_others(monkeypatch, fault):
    put("in/good1.npy")
    put("in/good2.npy", seed=1)
    if fault == "complex":
        np.save("in/bad.npy", white(CLEAN, 10) + 1j * white(CLEAN, 10, 2))
    elif fault == "broken link":
        Path("in/bad.npy").symlink_to("absent")
    elif fault == "late damage":
        tifffile.imwrite("in/bad.tif", white(CLEAN, 10), compression="zlib")
        read = patches._read

        def damage_once_surveyed(*arguments):
            Path("in/bad.tif").write_bytes(bytes(9000))
            return read(*arguments)

        monkeypatch.setattr(patches, "_read", damage_once_surveyed)
    else:
        np.save("in/bad.npy", white(CLEAN[:20], 10))
    done = run("denoise", "in", "-o", "out", *QUICK, *["--noise-region", 0, 48, 0, 48] * ("region" in fault))
    assert "1 failed:\n  bad." in done.stderr
    assert visible(Path("out")) == ["good1.npy", "good2.npy", "model.safetensors"]


def test_each_file_is_surveyed_once_and_small_files_are_restored_side_by_side(monkeypatch, with_threads):
    def choose_family(sample, *arguments):
        surveyed.append(sample.channel.stack.name)
        return noise_fit.choose_family(sample, *arguments)

    def restoring(*arguments, **options):
        together.wait()
        return plain_restoring(*arguments, **options)

    for seed in range(4):
        put(f"in/{seed}.npy", seed)
    with_threads(2)
    surveyed, together = [], threading.Barrier(2, timeout=20)
    plain_restoring = ApplyOptions.write_result
    monkeypatch.setattr(pipeline, "choose_family", choose_family)
    monkeypatch.setattr(ApplyOptions, "write_result", restoring)
    assert run("denoise", "in", "-o", "out", *QUICK).exit_code == 0
    assert sorted(surveyed) == [f"{seed}.npy" for seed in range(4)]
    monkeypatch.setattr(ApplyOptions, "write_result", plain_restoring)
    run("apply", "out/model.safetensors", "in/2.npy", "-o", "alone.npy", "--passes", 1)
    np.testing.assert_allclose(np.load("out/2.npy"), np.load("alone.npy"), atol=1e-3)


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
def test_two_results_with_one_name_are_found_before_any_process_writes_either():
    put("in/a/x.npy")
    put("in/b/x.npy", seed=1)
    Path("out/a").mkdir(parents=True)
    Path("out/b").symlink_to("a")
    folder = Folder(Path("out"), ReadOptions(recursive=True), ApplyOptions(), Guard(overwrite=True))
    list(folder.list_inputs([Path("in")]))
    assert [item.image.name for item in folder.items] == ["a/x.npy"]
    assert folder.failures == {"b/x.npy": "out/b/x.npy is named for two outputs."}


def test_a_batch_of_photon_counts_goes_on_with_its_saved_model():
    Path("in").mkdir()
    np.save("in/a.npy", np.random.default_rng(0).poisson(3 * blobs((96, 96))))
    done = [run("denoise", "in", "-o", "out", *QUICK) for _ in range(2)]
    assert "photon" in done[0].stderr
    assert (done[1].exit_code, "were there already" in done[1].stderr) == (0, True)


def put_slices(folder, seed):
    """A volume as DICOM slices, whose files have the same names in every folder."""
    Path(folder).mkdir()
    for z in range(2):
        pixels = white(CLEAN, 10, 2 * seed + z).astype(np.uint16)
        image = pydicom.Dataset()
        image.SOPClassUID = pydicom.uid.MRImageStorage
        image.SeriesInstanceUID = "1.2.3"
        image.SOPInstanceUID = f"1.2.3.{z}"
        image.ImagePositionPatient = [0, 0, z]
        image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        image.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        image.save_as(f"{folder}/{z}.dcm", enforce_file_format=True)


def test_folders_that_swap_names_do_not_keep_the_results_of_one_another(apply):
    put_slices("one", seed=1)
    put_slices("two", seed=2)
    assert apply("one", "two", "-o", "out").exit_code == 0
    for old, new in (("one", "aside"), ("two", "one"), ("aside", "two")):
        Path(old).rename(new)
    done = apply("one", "two", "-o", "out")
    assert (done.exit_code, done.stderr.count("not from today's input")) == (2, 2)


def test_slices_in_a_subfolder_stay_one_image(apply):
    Path("in/patient").mkdir(parents=True)
    put_slices("in/patient/scan", seed=1)
    assert apply("in", "--recursive", "-o", "out").exit_code == 0
    assert ne.open_stack("out/patient/scan.ome.tif").shape == (2, 48, 48)


def test_a_copy_and_a_link_get_results_of_their_own(apply):
    put_slices("one", seed=1)
    put("a.tif")
    assert apply("one", "a.tif", "-o", "out").exit_code == 0
    shutil.copytree("one", "two")
    Path("b.tif").symlink_to("a.tif")
    assert apply("one", "two", "a.tif", "b.tif", "-o", "out").exit_code == 0
    assert sorted(stamps()) == ["a.tif", "b.tif", "one.ome.tif", "two.ome.tif"]


def test_a_batch_adds_little_to_the_length_of_a_path():
    put("in/a.tif")
    put("in/b.tif", seed=1)
    assert run("denoise", "in", "-o", "out", *QUICK).exit_code == 0
    assert max(len(str(path.relative_to("out"))) for path in Path("out").rglob("*")) < 70


def test_the_journal_knows_a_batch_by_its_options_and_no_python_name():
    """If this key changes, the batches that users have half finished start again."""
    how = ApplyOptions(ne.NoiseSettings(sigma=3), output=OutputOptions(passes=2, same_dtype=True, strength=0.5))
    folder = Folder(Path("out"), ReadOptions(axes="ZYX"), how, Guard())
    options = ["--axes", "ZYX", "--sigma", "3.0", "--passes", "2", "--dtype", "same", "--strength", "0.5"]
    text = json.dumps({"command": "apply", "model": "abc", "options": options})
    assert folder.make_recipe(SimpleNamespace(fingerprint="abc")).key == hashlib.sha256(text.encode()).hexdigest()[:20]


def test_a_record_names_the_model_and_its_checksum(model_path, denoiser):
    def model_of(name):
        record = json.loads(json.loads(tifffile.tiffcomment(name))["napari_esure"]["record"])
        return record["model"], record["model_sha256"]

    def name_and_checksum(path):
        return Path(path).name, hashlib.sha256(Path(path).read_bytes()).hexdigest()

    put("in/a.tif")
    put("in/b.tif", seed=1)
    run("denoise", "in", "-o", "out", *QUICK)
    run("denoise", "in/a.tif", "-o", "trained.tif", "--save-model", "new.safetensors", *QUICK)
    run("apply", model_path, "in/a.tif", "-o", "applied.tif")
    ne.write_stack("unsaved.tif", denoiser.apply_lazily("in/a.tif"))
    assert model_of("out/b.tif") == name_and_checksum("out/model.safetensors")
    assert model_of("trained.tif") == name_and_checksum("new.safetensors")
    assert model_of("applied.tif") == name_and_checksum(model_path)
    assert model_of("unsaved.tif") == (None, name_and_checksum(model_path)[1])


def test_small_files_share_a_batch_and_are_passed_once(apply, network_calls, monkeypatch):
    monkeypatch.setattr(recipe, "choose_batch_effort", lambda _: 0)  # the assessment has passes of its own
    for seed in range(8):
        put(f"in/{seed}.npy", seed)
    assert apply("in", "-o", "out").exit_code == 0
    assert sorted(shape[0] for shape in network_calls) == [1, 1, 1, 1, 2, 2]  # the last ones are for idle workers


def test_a_file_that_fails_in_a_shared_batch_fails_alone(apply, monkeypatch):
    def read_stored(channel, *arguments):
        if channel.stack.name == "3.npy":
            raise ne.InputError("The disk is gone")
        return plain(channel, *arguments)

    for seed in range(8):
        put(f"in/{seed}.npy", seed)
    plain = Channel.read_stored
    monkeypatch.setattr(Channel, "read_stored", read_stored)
    assert "7 results were written, but 1 failed" in apply("in", "-o", "out").stderr


def test_a_training_file_is_opened_hashed_and_assessed_once(monkeypatch):
    def counted(name, function, path_of):
        return lambda *given, **options: calls.append((name, path_of(*given))) or function(*given, **options)

    for seed in range(3):
        put(f"in/{seed}.npy", seed)
    calls = []
    monkeypatch.setattr(ReadOptions, "open", counted("opened", ReadOptions.open, lambda _, path, *position: path))
    monkeypatch.setattr(journal, "hash_file", counted("hashed", journal.hash_file, lambda path: path))
    assess = counted("assessed", restoration.assess, lambda each, *_: each[0].analysis.channel.stack.files[0])
    monkeypatch.setattr(restoration, "assess", assess)
    assert "Estimated error" in run("denoise", "in", "-o", "out", *QUICK).stdout
    assert [name for name, path in calls if path.parts[-2:] == ("in", "1.npy")] == ["opened", "hashed", "assessed"]


@pytest.mark.parametrize("options", [(), ("--strength", 0.5)])
def test_the_residual_of_a_large_result_costs_no_second_pass(apply, monkeypatch, network_calls, options):
    put("a.npy")
    monkeypatch.setattr("napari_esure.workflows.apply_options.MAX_IN_MEMORY_VALUES", 0)
    apply("a.npy", "-o", "plain.npy", *options)
    without = len(network_calls)
    apply("a.npy", "-o", "result.npy", "--residual", "residual.npy", *options)
    assert len(network_calls) == 2 * without
    np.testing.assert_allclose(np.load("result.npy") + np.load("residual.npy"), np.load("a.npy"), atol=1e-3)
