import dask.array
import nibabel
import numpy as np
import pytest
import tifffile
from script import run

import napari_esure as ne
from napari_esure.io.inputs import as_companion, as_stack, as_stack_beside
from napari_esure.workflows.sources import ReadOptions

PARTS = np.random.default_rng(0).integers(-99, 99, (5, 40, 48, 2)).astype(np.int16)
JOINED = (PARTS @ [1, 1j]).astype(np.complex64)


@pytest.mark.parametrize("kind", [np.asarray, dask.array.from_array])
@pytest.mark.parametrize("axes", ["TYXI", "tiyx", "ITYX"])
def test_an_axis_named_i_makes_a_stack_complex(kind, axes):
    stack = as_stack(kind(np.moveaxis(PARTS, -1, axes.upper().index("I"))), axes)
    assert (stack.axes, stack.shape) == ("TYX", JOINED.shape)
    for key in (..., 2, (slice(1, 4), 7, slice(0, 9, 2)), (1, 2, 3)):
        np.testing.assert_array_equal(stack.data[key], JOINED[key], strict=True)
    assert as_stack(stack, axes).shape == JOINED.shape


@pytest.mark.parametrize(
    ("data", "axes", "cause"),
    [(PARTS, "IYXC", "length is 2"), (PARTS[:2], "IYXI", "repeated"), (PARTS * 1j, "TYXI", "complex already")],
)
def test_an_axis_that_cannot_hold_the_parts_is_refused(data, axes, cause):
    with pytest.raises(ne.InputError, match=cause):
        ne.Stack(data, axes)


def test_a_value_is_missing_if_both_parts_are():
    stack = ne.Stack(np.array([[[-9, -9], [-9, 1]]]), "YXI", extras={"nodata": -9})
    np.testing.assert_array_equal(stack.values((0, slice(None))), [np.nan, -9 + 1j])


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.tif", tifffile.imwrite)])
@pytest.mark.parametrize(("axes", "part"), [("TYXI", ...), ("YXI", 0)])
def test_a_companion_is_joined_as_its_image_was(tmp_path, name, save, axes, part):
    save(path := tmp_path / name, PARTS[part])
    like = ReadOptions(axes).open(path)
    for other in (
        ReadOptions(axes).open_companion(path, like),
        *(as_companion(x[part], like, "") for x in (PARTS, JOINED)),
    ):
        assert other.axes == axes[:-1]
        np.testing.assert_array_equal(other.data[...], JOINED[part])
    assert as_stack_beside(PARTS[:3, :20], like).shape == (3, 20, 48)
    assert as_companion(abs(JOINED[part]), like, "reference").dtype.kind == "f"
    with pytest.raises(ne.InputError, match="has shape"):
        as_companion(PARTS[part], ne.Stack(JOINED[part], axes[:-1]), "")


def test_the_result_is_complex(tmp_path, clean):
    for name, parts in zip("ab", PARTS, strict=False):
        np.save(tmp_path / f"{name}.npy", parts + 20 * clean[:40, :48, None])
    options = "--axes", "YXI", "--pair", tmp_path / "b.npy", "--steps", 1, "--passes", 1
    assert run("denoise", tmp_path / "a.npy", "-o", tmp_path / "out.npy", *options).exit_code == 0
    result = np.load(tmp_path / "out.npy")
    assert (result.shape, result.dtype) == ((40, 48), np.complex64)


def test_joined_parts_stay_on_a_nifti_s_grid(tmp_path):
    nibabel.save(nibabel.Nifti1Image(PARTS, affine := np.diag([2.0, -3, 4, 1])), tmp_path / "a.nii")
    ne.write_stack(tmp_path / "b.nii", ne.open_stack(tmp_path / "a.nii", axes="IZYX"))
    np.testing.assert_array_equal((image := nibabel.load(tmp_path / "b.nii")).dataobj, JOINED)
    np.testing.assert_array_equal(image.affine, affine)


def test_a_stack_shows_itself_in_a_line():
    stack = ne.Stack(PARTS[..., 0], "TYX", {"T": 1 / 30}, name="a\nb", extras={"more": PARTS})
    assert repr(stack) == r"<Stack 'a\nb': TYX (5, 40, 48) int16, T 0.0333333 s>"
