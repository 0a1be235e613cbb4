import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
import zarr
from plates import make_field, number_of, write_plate, write_series
from script import run, visible

import napari_esure as ne
from napari_esure.data.optics import Optics, get_optics, with_optics
from napari_esure.events import run_task
from napari_esure.io import gathering
from napari_esure.io.common import Part
from napari_esure.io.formats import ome_zarr, tiff
from napari_esure.io.guard import Guard
from napari_esure.training import fit
from napari_esure.workflows import journal, runs
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.folder import Folder
from napari_esure.workflows.recipe import Recipe
from napari_esure.workflows.sources import ReadOptions

QUICK = "--steps", 1, "--passes", 1
ALL = "--image", "all"
FIELDS = "A/1/0", "A/1/1", "B/2/0"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def apply(model_path):
    return lambda *words: run("apply", model_path, "--passes", 1, *words)


@pytest.fixture
def written(monkeypatch):
    """The names of the images whose results are computed."""

    def write(recipe, prepared, *arguments):
        names.append(prepared.item.image.name)
        return plain(recipe, prepared, *arguments)

    names, plain = [], Recipe.write
    monkeypatch.setattr(Recipe, "write", write)
    return names


@pytest.fixture
def trained_on(monkeypatch):
    def begin(self, given, *arguments, **options):
        sources.extend(given)
        plain(self, given, *arguments, **options)

    sources, plain = [], fit.Fit.__init__
    monkeypatch.setattr(fit.Fit, "__init__", begin)
    return sources


def read(path, image=None):
    stack = ne.open_stack(path, image=image)
    return stack.read((slice(None),) * len(stack.shape))


def list_series(path):
    with tifffile.TiffFile(path) as file:
        return [(series.name, number_of(series.asarray())) for series in file.series]


def read_ome(path):
    attributes = zarr.open_group(path, mode="r").attrs
    return attributes.get("ome", attributes)


def list_results(folder="out"):
    paths = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.suffix in (".tif", ".npy"))
    return sorted(path.as_posix() for path in paths if journal.NAME not in path.parts)


def list_parts(folder="."):
    return list(Path(folder, journal.NAME).glob("*/*.ome.*"))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_plate_is_written_as_a_plate(zarr_format):
    write_plate(Path("plate.ome.zarr"), zarr_format=zarr_format)
    done = run("denoise", "plate.ome.zarr", *ALL, "-o", "out.ome.zarr", *QUICK, "--json")
    assert json.loads(done.stdout)["outputs"] == ["out.ome.zarr"]
    version = {"version": "0.4"} if zarr_format == 2 else {}
    assert read_ome("out.ome.zarr")["plate"] == read_ome("plate.ome.zarr")["plate"] | version
    assert read_ome("out.ome.zarr/A/1")["well"] == read_ome("plate.ome.zarr/A/1")["well"] | version
    for number, field in enumerate(FIELDS):
        pixels = zarr.open_group("out.ome.zarr", mode="r")[field[0]][field[2:]]["0"][:]
        assert (number_of(pixels), ne.open_stack("out.ome.zarr", image=field).scale["X"]) == (number, 0.5)
        assert np.diff(pixels).std() < 0.7 * np.diff(make_field(number)).std()
    assert (Path("out.ome.zarr.model.safetensors").exists(), list_parts()) == (True, [])


def test_a_plate_is_replaced_only_if_it_holds_nothing_else(apply):
    write_plate(Path("plate.ome.zarr"))
    words = "plate.ome.zarr", *ALL, "-o", "out.ome.zarr", "--overwrite"
    assert apply(*words).exit_code == apply(*words).exit_code == 0
    zarr.create_group("out.ome.zarr/B/2/0/labels", zarr_format=2)
    assert "holds B/2/0/labels" in apply(*words).stderr
    for inside in ("plate.ome.zarr", "plate.ome.zarr/A/out.ome.zarr", "plate.ome.zarr/A"):
        assert "never replaced" in apply("plate.ome.zarr", *ALL, "-o", inside, "--overwrite").stderr


def test_paths_in_a_plate_do_not_lead_out_of_the_result(apply):
    write_plate(Path("in/plate.ome.zarr"))
    shutil.copytree("in/plate.ome.zarr/B/2/0", "in/outside")
    images = [{"path": "0"}, {"path": "../../../outside"}]
    zarr.open_group("in/plate.ome.zarr/B/2", mode="r+").attrs["well"] = {"images": images}
    done = apply("in/plate.ome.zarr", *ALL, "-o", "out.ome.zarr")
    assert (done.exit_code, "3 results were written, but 1 failed" in done.stderr) == (2, True)
    assert (Path("outside").exists(), read_ome("out.ome.zarr/B/2")["well"]["images"]) == (False, images[:1])


def test_a_well_that_was_not_imaged_is_no_failure_but_a_damaged_one_is(apply):
    write_plate(Path("plate.ome.zarr"), ["A/1/0", "A/2/0", "A/3/0"])
    shutil.rmtree("plate.ome.zarr/A/1")
    done = apply("plate.ome.zarr", *ALL, "-o", "out.ome.zarr")
    assert (done.exit_code, "no positions: A/1" in done.stderr) == (0, True)
    Path("plate.ome.zarr/A/2/.zattrs").unlink()
    assert "1 failed:\n  plate.ome.zarr [A/2]" in apply("plate.ome.zarr", *ALL, "-o", "other.ome.zarr").stderr


def test_a_damaged_field_fails_alone_and_is_added_once_it_is_repaired(apply, written):
    write_plate(Path("plate.ome.zarr"))
    Path("plate.ome.zarr/B/2/0/0").rename("aside")
    words = "plate.ome.zarr", *ALL, "-o", "out.ome.zarr"
    for _ in range(2):
        done = apply(*words)
        assert (done.exit_code, "1 failed:\n  plate.ome.zarr [B/2/0]" in done.stderr) == (2, True)
    assert [well["path"] for well in read_ome("out.ome.zarr")["plate"]["wells"]] == ["A/1"]
    Path("aside").rename("plate.ome.zarr/B/2/0/0")
    assert apply(*words).exit_code == apply(*words).exit_code == 0
    assert sorted(written) == [f"plate.ome.zarr [{field}]" for field in FIELDS]
    assert ([number_of(read("out.ome.zarr", field)) for field in FIELDS], list_parts()) == ([0, 1, 2], [])


def test_an_interrupted_plate_has_no_final_name_and_goes_on_field_by_field(denoiser, written):
    def begin():
        folder = Folder(Path("out"), ReadOptions(image="all"), ApplyOptions(), Guard())
        run_task(folder.list_inputs([Path("plate.ome.zarr")]))
        return folder, folder.make_recipe(denoiser)

    write_plate(Path("plate.ome.zarr"))
    folder, recipe = begin()
    task = folder.process_each(recipe, lambda item, guard: recipe.restore(denoiser, item, guard), "Restoring")
    while len(list_parts("out")) < 2:
        next(task)
    task.close()
    assert visible(Path("out")) == []
    folder, _ = begin()
    run_task(folder.restore(denoiser))
    assert len(written) == 3
    found = [number_of(read(each.path, each.item.address_in_result)) for each in folder.written]
    assert (found, [each.was_there for each in folder.written]) == ([0, 1, 2], [True, True, False])


@pytest.mark.parametrize("changed", ["plate.ome.zarr", "out.ome.zarr"])
def test_an_old_plate_never_passes_for_a_new_one(apply, changed):
    write_plate(Path("plate.ome.zarr"))
    words = "plate.ome.zarr", *ALL, "-o", "out.ome.zarr"
    apply(*words)
    zarr.open_array(f"{changed}/A/1/1/0", mode="r+")[0, 0] = 1
    before, done = journal.hash_file(Path("out.ome.zarr")), apply(*words)
    assert (done.exit_code, "not from today's input" in done.stderr) == (2, True)
    assert journal.hash_file(Path("out.ome.zarr")) == before


def test_positions_share_an_ome_tiff_with_their_names_and_calibration(apply):
    write_series(Path("multi.ome.tif"), ["<left> & µ", "twin", "twin"])
    assert apply("multi.ome.tif", *ALL, "-o", "out.ome.tif").exit_code == 0
    assert list_series("out.ome.tif") == [("<left> & µ", 0), ("twin@1", 1), ("twin@2", 2)]
    assert ne.open_stack("out.ome.tif", image="twin@2").scale["X"] == pytest.approx(0.3)
    assert apply("multi.ome.tif", "--image", 2, "-o", "alone.tif").exit_code == 0
    np.testing.assert_allclose(read("out.ome.tif", 2), read("alone.tif"), atol=1e-2)


def test_gathered_images_keep_their_axes_types_and_optics():
    values = np.random.default_rng(0).integers(0, 200, 10_000)
    layouts = {"CYX": (2, 8, 9), "YXS": (7, 9, 3), "TQYX": (2, 3, 8, 9), "ZCYX": (3, 2, 5, 4), "TZQYX": (2, 2, 2, 4, 4)}
    stacks = {}
    for number, (axes, shape) in enumerate(layouts.items()):
        stack = ne.Stack(np.resize(values[number:], shape).astype("uint8" if "S" in axes else "float32"), axes)
        optics = Optics.from_metadata("MultiPhotonMicroscopy", na=1 + 0.1 * (number % 2), wavelength=500 + number)
        stacks[axes] = with_optics(stack, [optics] * stack.size("C"))
        ne.write_stack(f"{axes}.ome.tif", stacks[axes])
    parts = [Part(Path(f"{axes}.ome.tif"), axes, axes) for axes in stacks]
    run_task(gathering.OME_TIFF.gather(Guard().claim(Path("all.ome.tif")), parts, Path("input.lif")))
    for axes, stack in stacks.items():
        found = ne.open_stack("all.ome.tif", image=axes)
        assert (found.axes, found.dtype, get_optics(found)) == (axes, stack.dtype, get_optics(stack))
        np.testing.assert_array_equal(read("all.ome.tif", axes), stack.data)
    described = ElementTree.fromstring(tifffile.tiffcomment("all.ome.tif"))
    ids = [element.get("ID") for element in described.iterfind(".//{*}Channel")]
    assert len(set(ids)) == len(ids) >= 5
    assert len(described.findall("{*}Instrument")) == 2


def test_positions_share_an_ome_zarr(apply):
    write_series(Path("multi.ome.tif"), ["left", "right"])
    words = "multi.ome.tif", *ALL, "-o", "out.ome.zarr", "--overwrite"
    assert apply(*words).exit_code == apply(*words).exit_code == 0
    assert read_ome("out.ome.zarr/OME")["series"] == ["0", "1"]
    assert (read_ome("out.ome.zarr/1")["multiscales"][0]["name"], number_of(read("out.ome.zarr", 1))) == ("right", 1)


def test_a_format_of_one_image_gets_a_file_for_each_position(apply):
    write_series(Path("multi.ome.tif"), ["../up", "a:b", "A?B", "***"])
    assert apply("multi.ome.tif", *ALL, "-o", "out.npy").exit_code == 0
    found = {path.name: number_of(np.load(path)) for path in Path().glob("*.npy")}
    assert found == {"out_up.npy": 0, "out_a_b@1.npy": 1, "out_A_B@2.npy": 2, "out_position_3.npy": 3}


def test_one_file_gives_its_first_image_unless_all_are_asked_for(apply):
    write_series(Path("multi.ome.tif"), ["left", "right"])
    done = apply("multi.ome.tif", "-o", "first.ome.tif")
    assert ("--image all" in done.stderr, len(list_series("first.ome.tif"))) == (True, 1)
    assert apply("multi.ome.tif", *ALL, "-o", "out").exit_code == 0
    assert list_series("out/multi.ome.tif") == [("left", 0), ("right", 1)]
    assert apply("first.ome.tif", *ALL, "-o", "again.tif", "--residual", "residual.tif").exit_code == 0


def test_a_folder_takes_every_position_and_nothing_else(apply):
    write_series(Path("in/multi.ome.tif"), ["left", "right", "label image"])
    with tifffile.TiffWriter("in/previewed.tif") as writer:
        writer.write(make_field(0))
        writer.write(np.zeros((4, 4, 3), np.uint8))
    variables = {"a": make_field(0), "clean": make_field(1), "mask": make_field(0) > 0, "dt": 1.0, "t": np.ones((1, 9))}
    scipy.io.savemat("in/variables.mat", variables)
    with h5py.File("in/groups.h5", "w") as file:
        for number in range(2):
            file[f"pos{number}/raw"] = make_field(number)
            file[f"pos{number}/labels"] = make_field(5)
    done = apply("in", "-o", "out")
    assert (done.exit_code, "no positions: label image" in done.stderr) == (0, True)
    assert ("no positions: clean" in done.stderr, "only the first" in done.stderr) == (True, False)
    assert {name: [number for _, number in list_series(Path("out", name))] for name in list_results()} == {
        "groups.ome.tif": [0, 1],
        "multi.ome.tif": [0, 1],
        "previewed.tif": [0],
        "variables.ome.tif": [0],
    }
    apply("in/variables.mat", *ALL, "-o", "asked.ome.tif")
    assert list_series("asked.ome.tif") == [("a", 0), ("clean", 1)]
    apply("in/multi.ome.tif", "in/groups.h5", "--image", 1, "-o", "second")
    assert [number for _, number in list_series("second/multi.ome.tif")] == [1]


@pytest.mark.parametrize(
    ("names", "numbers"), [(["right", "left"], [1, 0]), (["third", "fourth"], [0, 1])], ids=["by name", "by order"]
)
def test_companions_are_matched_by_path_and_position(trained_on, names, numbers):
    for offset, day in enumerate(("day1", "day2")):
        write_series(Path(f"in/{day}/a.ome.tif"), ["left", "right"], [2 * offset, 2 * offset + 1])
        for seed, kind in enumerate(("second", "clean"), start=1):
            write_series(Path(f"in/{kind}/{day}/a.ome.tif"), names, [2 * offset + each for each in numbers], seed)
    words = "--pair", "in/second", "--reference", "in/clean", "--recursive", "--steps", 1
    assert run("train", "in", "-o", "model.safetensors", *words).exit_code == 0
    found = [[number_of(stack.data[:, :]) for stack in (each.stack, each.pair, each.reference)] for each in trained_on]
    assert found == [[number] * 3 for number in range(4)]


def test_a_position_without_a_second_exposure_fails_alone():
    write_series(Path("a.ome.tif"), ["left", "right"])
    write_series(Path("b.ome.tif"), ["right"], [1], seed=1)
    done = run("denoise", "a.ome.tif", *ALL, "--pair", "b.ome.tif", "-o", "out.tif", *QUICK)
    assert (done.exit_code, "matches left" in done.stderr, list_series("out.tif")) == (2, True, [("right", 1)])


@pytest.mark.parametrize("command", ["train", "denoise"])
def test_training_is_spread_over_files_and_positions(monkeypatch, trained_on, command):
    monkeypatch.setattr(runs, "MAX_TRAINING_IMAGES", 3)
    for number in range(3):
        write_series(Path(f"in/{number}.ome.tif"), "abc")
    assert run(command, "in", "-o", "out", "--steps", 1).exit_code == 0
    assert [source.stack.name for source in trained_on] == ["0.ome.tif [a]", "1.ome.tif [b]", "2.ome.tif [c]"]


def test_each_position_is_reconstructed():
    write_series(Path("multi.ome.tif"), ["left", "right"])
    np.save("psf.npy", np.outer([1, 2, 1], [1, 2, 1]) / 16)
    done = run("reconstruct", "multi.ome.tif", *ALL, "--psf", "psf.npy", "--steps", 1, "-o", "out.ome.tif")
    assert (done.exit_code, list_series("out.ome.tif")) == (0, [("left", 0), ("right", 1)])


def test_a_file_is_listed_and_hashed_once_for_all_its_positions(apply, monkeypatch, with_threads):
    def count(module, name):
        plain = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path: calls.append((name, path.name)) or plain(path))

    write_series(Path("in/multi.ome.tif"), "abcd")
    write_plate(Path("in/plate.ome.zarr"))
    with_threads(1)
    calls = []
    for module, name in ((tiff, "list_entries"), (ome_zarr, "list_entries"), (journal, "hash_file")):
        count(module, name)
    assert apply("in", "-o", "out").exit_code == 0
    assert sorted(call for call in calls if call[1] in ("multi.ome.tif", "plate.ome.zarr")) == [
        ("hash_file", "multi.ome.tif"),
        ("list_entries", "multi.ome.tif"),
        ("list_entries", "plate.ome.zarr"),
    ]


def put(*names):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        ne.write_stack(name, ne.Stack(make_field(number), "YX"))


def test_subfolders_are_mirrored(apply):
    put("in/a.npy", "in/x/a.npy", "in/x/y/a.npy", "in/.hidden/a.npy", "in/x/b.zarr")
    Path("in/x/loop").symlink_to("..")
    Path("in/x/y/above").symlink_to(Path.cwd())
    for _ in range(2):
        done = apply("in", "--recursive", "-o", "in/out")
        assert (done.exit_code, list_results("in/out")) == (0, ["a.npy", "x/a.npy", "x/y/a.npy"])
    assert "4 of the results were there" in done.stderr
    assert [number_of(read(f"in/out/{name}")) for name in ("a.npy", "x/a.npy", "x/y/a.npy", "x/b.zarr")] == [0, 1, 2, 4]


def test_folders_that_are_stacks_keep_their_positions(apply):
    for time in range(2):
        write_series(Path(f"in/x/cells/t{time}.ome.tif"), ["left", "right"], seed=time)
    assert apply("in", "--recursive", "--as-stack", "-o", "out").exit_code == 0
    assert list_series("out/x/cells.ome.tif") == [("left", 0), ("right", 1)]
    assert ne.open_stack("out/x/cells.ome.tif", image="right").axes == "TYX"


def test_several_trees_keep_their_names(apply):
    put("control/a.npy", "treated/a.npy")
    apply("control", "treated", "--recursive", "-o", "out")
    assert list_results() == ["control/a.npy", "treated/a.npy"]


@pytest.mark.parametrize("output", ["in", "in/x"])
def test_a_tree_is_not_mirrored_onto_its_own_images(apply, output):
    put("in/x/a.npy", "in/x/x/a.npy", "in/y/a.npy")
    done = apply("in", "--recursive", "-o", output, "--overwrite")
    assert ("never replaced" in done.stderr, len(list_results("in"))) == (True, 3)


def test_subfolders_that_are_not_taken_are_named(apply):
    put("in/a.npy")
    for _ in range(2):
        assert "--recursive" not in apply("in", "-o", "in/out").stderr
    put("in/x/y/a.npy")
    assert "--recursive" in apply("in", "-o", "in/out").stderr
    assert "--recursive" in apply("in/x", "-o", "other").stderr
