"""The frames of a series are sorted into images and volumes, however the scanner has numbered them."""

import gzip
import struct
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from dicom_files import ORIENTATION, dataset, placed, write
from pydicom.tag import Tag
from reader_checks import assert_holds, assert_refused, pixels, values

import napari_esure as ne

SERIES = values(3, 4, 9, 14)
# Each slice has its volumes in another order, and the first has them in the right one.
SHUFFLED = [((place + z) % 3, z) for z in range(4) for place in range(3)]
GRADIENTS = [[0.0, 0, 1], [1.0, 0, 0], [0.0, 1, 0]]

SIEMENS_B = 0x19, "SIEMENS MR HEADER", 0x0C, "IS"
SIEMENS_GRADIENT = 0x19, "SIEMENS MR HEADER", 0x0E, "FD"
SIEMENS_MOSAIC = 0x19, "SIEMENS MR HEADER", 0x0A, "US"
SIEMENS_CSA = 0x29, "SIEMENS CSA HEADER", 0x10, "OB"
GE_TYPE = 0x43, "GEMS_PARM_01", 0x2F, "SS"
GE_B = 0x43, "GEMS_PARM_01", 0x39, "IS"
GE_GRADIENT_X = 0x19, "GEMS_ACQU_01", 0xBB, "DS"
PHILIPS_B = 0x2001, "Philips Imaging DD 001", 0x03, "FL"
PHILIPS_GRADIENT_RL = 0x2005, "Philips MR Imaging DD 001", 0xB0, "FL"


def write_classic(folder, describe):
    """`describe` gives the attributes of a volume from its number."""
    for number, (volume, z) in enumerate(SHUFFLED):
        attributes = {"InstanceNumber": number + 1} | placed(z) | describe(volume)
        write(folder / f"IM{number}", SERIES[volume, z], **attributes)
    return folder


def write_enhanced(path, describe, dimensions=()):
    """`describe` gives the functional groups of a frame from its volume and slice."""
    each = []
    for volume, z in SHUFFLED:
        groups = {"PlanePositionSequence": {"ImagePositionPatient": placed(z)["ImagePositionPatient"]}}
        groups |= describe(volume, z)
        each.append(dataset(**{name: [dataset(**attributes)] for name, attributes in groups.items()}))
    shared = dataset(
        PlaneOrientationSequence=[dataset(ImageOrientationPatient=ORIENTATION)],
        PixelMeasuresSequence=[dataset(PixelSpacing=[0.5, 0.25])],
    )
    return write(
        path,
        np.array([SERIES[at] for at in SHUFFLED]),
        PerFrameFunctionalGroupsSequence=each,
        SharedFunctionalGroupsSequence=[shared],
        DimensionIndexSequence=[dataset(DimensionIndexPointer=Tag(name)) for name in dimensions],
    )


def assert_three_images(path, details):
    for number, volume in enumerate(SERIES):
        assert_holds(ne.open_stack(path, image=number), "ZYX", volume)
    assert ne.open_stack(path).images[1] == f"1: series 1 (4, 9, 14) {details}"


@pytest.mark.parametrize(
    "describe",
    [
        lambda n: {"TemporalPositionIdentifier": n + 1},
        lambda n: {"AcquisitionNumber": n + 9, "InstanceNumber": 1},
        lambda n: {"AcquisitionTime": ["095959.5", "1000", "100000.25"][n]},
        lambda n: {"AcquisitionTime": ["235959", "000001", "000003"][n]},
        lambda n: {"AcquisitionDate": f"2020010{n + 1}", "AcquisitionTime": f"1{5 - n}"},
        lambda n: {"AcquisitionDateTime": f"2020010112000{n}+0100"},
        lambda n: {"TriggerTime": 45 * n + 10},
        lambda n: {"FrameReferenceTime": 6000 * n},
    ],
)
def test_classic_volumes_run_in_time(tmp_path, describe):
    assert_holds(ne.open_stack(write_classic(tmp_path, describe)), "TZYX", SERIES)


@pytest.mark.parametrize(
    "describe",
    [
        lambda n: {"DiffusionBValue": [1000, 0, 500][n]},
        lambda n: {"DiffusionBValue": 1000, "DiffusionGradientOrientation": GRADIENTS[n]},
        lambda n: {"private": {SIEMENS_B: 500 * n}},
        lambda n: {"private": {SIEMENS_B: 1000, SIEMENS_GRADIENT: GRADIENTS[n]}},
        lambda n: {"private": {GE_B: [500 * n, 8, 0, 0]}},
        lambda n: {"private": {GE_GRADIENT_X: 1 - n}},
        lambda n: {"private": {PHILIPS_B: 500.0 * n}},
        lambda n: {"private": {PHILIPS_GRADIENT_RL: 1.0 - n}},
        lambda n: {"SequenceName": f"*ep_b1000#{n}"},
        lambda n: {"ImageType": ["ORIGINAL", "PRIMARY", "DIFFUSION"], "AcquisitionNumber": n},
        lambda n: {"InversionTime": [100, 1100, 180][n]},
        lambda n: {"FlipAngle": 5 * n + 2},
    ],
)
def test_classic_weightings_are_not_time_and_keep_the_order_of_acquisition(tmp_path, describe):
    stack = ne.open_stack(write_classic(tmp_path, describe))
    assert_holds(stack, "QZYX", SERIES)
    assert not stack.guessed


@pytest.mark.parametrize(
    ("describe", "details"),
    [
        (lambda n: {"EchoNumbers": n + 1}, "echo 2"),
        (lambda n: {"EchoTime": 5 * n + 5}, "TE 10 ms"),
        (lambda n: {"ImageType": ["ORIGINAL", "PRIMARY", "MPR"[n]]}, "phase"),
        (lambda n: {"private": {GE_TYPE: [0, 2, 3][n]}}, "real"),
        (lambda n: {"StackID": str(n + 1)}, "stack 2"),
    ],
)
def test_classic_echoes_components_and_stacks_are_images(tmp_path, describe, details):
    assert_three_images(write_classic(tmp_path, describe), details)


def test_magnitude_is_the_default_image(tmp_path):
    write_classic(tmp_path, lambda n: {"private": {GE_TYPE: 2 - n}})
    assert_holds(ne.open_stack(tmp_path), "ZYX", SERIES[2])


def test_what_varies_only_between_slices_changes_nothing(tmp_path):
    for volume, z in SHUFFLED:
        varying = {"EchoTime": 3 + z / 10, "InversionTime": 100 + z, "TriggerTime": 30 * volume + z}
        write(tmp_path / f"IM{volume}{z}", SERIES[volume, z], **placed(z), **varying)
    stack = ne.open_stack(tmp_path)
    assert_holds(stack, "TZYX", SERIES)
    assert (stack.images, stack.guessed) == ((), False)


def test_interleaved_slices_without_positions_stay_in_the_order_of_their_numbers(tmp_path):
    for z, second in enumerate([0, 2, 1, 3]):
        write(tmp_path / f"IM{second}", SERIES[0, z], InstanceNumber=z + 1, AcquisitionTime=f"12000{second}")
    assert_holds(ne.open_stack(tmp_path), "ZYX", SERIES[0])


def test_slices_with_other_weightings_are_refused(tmp_path):
    write_classic(tmp_path, lambda n: {"DiffusionBValue": 500 * n})
    write(tmp_path / "IM0", SERIES[0, 0], DiffusionBValue=3000, InstanceNumber=1, **placed(0))
    assert_refused(tmp_path, "different diffusion weightings")


@pytest.mark.parametrize(
    ("dimension", "axes"),
    [("TemporalPositionIndex", "TZYX"), ("DiffusionBValue", "QZYX"), (0x20051429, "QZYX")],
)
def test_dimension_indices_order_an_enhanced_file(tmp_path, dimension, axes):
    def describe(volume, z):
        return {"FrameContentSequence": {"DimensionIndexValues": [z + 1, 3 - volume]}}

    path = write_enhanced(tmp_path / "a.dcm", describe, ["InStackPositionNumber", dimension])
    assert_holds(ne.open_stack(path), axes, SERIES[::-1])


@pytest.mark.parametrize(
    ("group", "name", "make", "axes"),
    [
        ("FrameContentSequence", "FrameAcquisitionDateTime", lambda n: f"2020010112000{n}", "TZYX"),
        ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime", float, "TZYX"),
        ("MRModifierSequence", "InversionTimes", float, "QZYX"),
        ("MRDiffusionSequence", "DiffusionBValue", float, "QZYX"),
        (
            "MRDiffusionSequence",
            "DiffusionGradientDirectionSequence",
            lambda n: [dataset(DiffusionGradientOrientation=GRADIENTS[n])],
            "QZYX",
        ),
    ],
)
def test_without_indices_functional_groups_order_an_enhanced_file(tmp_path, group, name, make, axes):
    path = write_enhanced(tmp_path / "a.dcm", lambda volume, z: {group: {name: make(volume)}})
    assert_holds(ne.open_stack(path), axes, SERIES)


@pytest.mark.parametrize(
    ("group", "name", "each", "details"),
    [
        ("MRImageFrameTypeSequence", "ComplexImageComponent", ["MAGNITUDE", "PHASE", "IMAGINARY"], "phase"),
        ("MREchoSequence", "EffectiveEchoTime", [4.0, 8.0, 12.0], "TE 8 ms"),
        ("FrameContentSequence", "StackID", "123", "stack 2"),
    ],
)
def test_enhanced_echoes_components_and_stacks_are_images(tmp_path, group, name, each, details):
    assert_three_images(write_enhanced(tmp_path / "a.dcm", lambda volume, z: {group: {name: each[volume]}}), details)


def test_weightings_go_into_nifti_in_their_place(tmp_path):
    stack = ne.open_stack(write_classic(tmp_path / "in", lambda n: {"DiffusionBValue": n}))
    ne.write_stack(tmp_path / "a.nii", stack)
    image = nibabel.load(tmp_path / "a.nii")
    np.testing.assert_array_equal(image.dataobj, SERIES.T)
    np.testing.assert_allclose(image.affine[:3, 3], [-10, -20, 30])


def csa_header(normal):
    header = b"SV10\4\3\2\1" + struct.pack("<II64si4siii", 1, 77, b"SliceNormalVector", 3, b"FD", 4, 3, 77)
    return header + b"".join(struct.pack("<4i8s", 7, 7, 77, 7, f"{value:.3f}".encode()) for value in normal)


def write_mosaic(path, private):
    """Three slices, in two rows of two."""
    first, second, third = SERIES[0, :3]
    mosaic = np.block([[first, second], [third, 0 * first]])
    image_type = ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]
    return write(path, mosaic, ImageType=image_type, SpacingBetweenSlices=2, private=private, **placed(0))


@pytest.mark.parametrize("direction", [1, -1])
def test_a_mosaic_is_a_volume_in_its_place(tmp_path, direction):
    private = {SIEMENS_MOSAIC: 3, SIEMENS_CSA: csa_header([-direction, 0, 0])}
    stack = ne.open_stack(write_mosaic(tmp_path / "a.ima", private))
    assert_holds(stack, "ZYX", SERIES[0, :3][::direction])
    assert (stack.scale, stack.remarks) == ({"X": 250, "Y": 500, "Z": 2000}, ())
    first_tile = stack.extras["grid"].affine @ [0, 0, 1 - direction, 1]
    np.testing.assert_allclose(first_tile[:3], [-10, -(20 + 0.25 * 7), 30 - 0.5 * 4.5])


def test_a_mosaic_that_lacks_its_layout_says_so(tmp_path):
    stack = ne.open_stack(write_mosaic(tmp_path / "a.ima", {SIEMENS_MOSAIC: 3}))
    assert_holds(stack, "ZYX", SERIES[0, :3])
    assert "grid" not in stack.extras
    assert "which way" in stack.remarks[0]
    stack = ne.open_stack(write_mosaic(tmp_path / "b.ima", {}))
    assert stack.shape == (18, 28)
    assert "read as stored" in stack.remarks[0]


@pytest.mark.filterwarnings("ignore:The DICOM readers are highly experimental")
def test_a_scanner_s_diffusion_mosaics_are_read_as_nibabel_reads_them(tmp_path):
    from nibabel.nicom.dicomwrappers import wrapper_from_data

    expected = []
    for b_value in (0, 1000):
        with gzip.open(Path(nibabel.__file__).parent / f"nicom/tests/data/siemens_dwi_{b_value}.dcm.gz") as file:
            data = pydicom.dcmread(file)
        data.PixelData = ((values(896, 896) + b_value) % 4096).tobytes()  # the examples are blank
        data.save_as(tmp_path / f"{b_value}.dcm")
        expected.append(wrapper_from_data(data))
    stack = ne.open_stack(tmp_path)
    assert (stack.axes, stack.spectral_axis) == ("QZYX", (0, "diffusion"))
    np.testing.assert_array_equal(pixels(stack), [each.get_data().transpose(2, 0, 1) for each in expected])
    in_ras = np.diag([-1, -1, 1, 1]) @ expected[0].affine
    np.testing.assert_allclose(stack.extras["grid"].affine, in_ras[:, [1, 0, 2, 3]], atol=1e-3)


@pytest.mark.parametrize(
    ("describe", "expected"),
    [
        (lambda n: {"DiffusionBValue": 500 * n}, (0, "diffusion")),
        (lambda n: {"DiffusionBValue": 1000, "DiffusionGradientOrientation": GRADIENTS[n]}, (0, "diffusion")),
        (lambda n: {"ImageType": ["ORIGINAL", "PRIMARY", "DIFFUSION"], "AcquisitionNumber": n}, (0, "diffusion")),
        (lambda n: {"DiffusionBValue": 0, "FlipAngle": 5 * n + 2}, None),
        (lambda n: {"TemporalPositionIdentifier": n + 1}, None),
    ],
)
def test_only_diffusion_weightings_make_a_spectral_axis(tmp_path, describe, expected):
    assert ne.open_stack(write_classic(tmp_path, describe)).spectral_axis == expected
