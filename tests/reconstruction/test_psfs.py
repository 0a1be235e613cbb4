import numpy as np
import pytest
import scipy.io
import tifffile
from scenes import gaussian_psf, rmse, white
from scipy import ndimage, special

import napari_esure as ne
from napari_esure.data.optics import Optics, with_optics
from napari_esure.reconstruction.choice import choose_reconstruction

OPTICS = {"na": 1.2, "wavelength": 520, "immersion": "water"}
VOLUME = ne.Stack(np.zeros((9, 48, 48)), "ZYX", {"Z": 0.25, "Y": 0.04, "X": 0.04})
TRUE = gaussian_psf((2, 1.5, 1.5), 12)


def psf_of(stack=VOLUME, psf=None, bead=None, **settings):
    return choose_reconstruction(stack, ne.ReconstructionSettings(**settings), psf, bead).psf().data


def width(profile):
    """At half the maximum, in samples."""
    return np.mean(ndimage.zoom(profile, 50, grid_mode=True, mode="nearest") > profile.max() / 2) * len(profile)


def test_in_focus_it_is_the_airy_pattern():
    psf = psf_of(ne.Stack(np.zeros((200, 200)), "YX"), na=0.75, wavelength=600, pixel_size=0.02)
    radii = 2 * np.pi * 0.75 / 0.6 * 0.02 * np.arange(1, 60)
    row = psf[len(psf) // 2, len(psf) // 2 :]
    np.testing.assert_allclose(row[1:60] / row[0], (2 * special.j1(radii) / radii) ** 2, atol=1e-3)


def test_out_of_focus_it_is_the_transform_of_a_propagated_pupil():
    frequencies, psf = np.hypot(*np.meshgrid(*[np.fft.fftfreq(1024, 0.04)] * 2)), psf_of(**OPTICS)
    axial, middle = np.sqrt(((1.333 / 0.52) ** 2 - frequencies**2).clip(0)), len(psf) // 2
    pupils = [(frequencies < 1.2 / 0.52) * np.exp(2j * np.pi * axial * 0.25 * plane) for plane in range(5)]
    expected = np.abs(np.fft.ifft2(pupils)[:, :20, :20]) ** 2
    found = psf[middle : middle + 5, 47:67, 47:67]
    np.testing.assert_allclose(found / found.max(), expected / expected.max(), atol=2e-3)
    np.testing.assert_allclose(psf.sum((1, 2)), 1 / len(psf), rtol=1e-3)


def test_a_pixel_gathers_the_light_that_falls_on_it():
    plane = ne.Stack(np.zeros((300, 300)), "YX")
    coarse, fine = (psf_of(plane, na=0.75, wavelength=500, pixel_size=size) for size in (0.6, 0.04))
    middle = slice(len(fine) // 2 - 7, len(fine) // 2 + 8)
    assert coarse.max() == pytest.approx(fine[middle, middle].sum(), rel=0.02)


def test_scanning_microscopes_have_their_known_widths():
    """Those of Wilson (J. Microscopy 2011) for a closed pinhole, and of Zipfel and others (Nat. Biotech. 2003)."""

    def lateral(**more):
        psf = psf_of(**OPTICS | more)
        return 40 * width(psf[len(psf) // 2, psf.shape[1] // 2])

    closed = lateral(microscope="confocal", pinhole=0.1, excitation=520)
    assert closed == pytest.approx(0.37 * 520 / 1.2, rel=0.04)
    assert 1.1 * closed < lateral(microscope="confocal", excitation=520) < lateral()
    expected = 2 * np.sqrt(np.log(2)) * 0.325 * 920 / (np.sqrt(2) * 1.2**0.91)
    assert lateral(microscope="two-photon") == pytest.approx(expected, rel=0.08)
    assert lateral(microscope="two-photon", wavelength=920) == lateral(microscope="two-photon")
    light = psf_of(**OPTICS, microscope="confocal").sum((1, 2))
    assert light[len(light) // 2 + 4] < 0.1 * light.max()


def test_the_file_gives_the_optics_and_the_settings_override_them(tmp_path):
    lens = '<Instrument ID="Instrument:0"><Objective ID="Objective:0" LensNA="1.4" Immersion="Oil"/></Instrument>'
    channels = {"EmissionWavelength": [0.46, 0.61], "EmissionWavelengthUnit": ["µm"] * 2}
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.1, "PhysicalSizeY": 0.1, "PhysicalSizeZ": 0.3, "Channel": channels}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", np.zeros((2, 5, 32, 32), "u2"), metadata=metadata)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace("<Image ", f"{lens}<Image ").encode())
    bare = ne.Stack(np.zeros((2, 5, 32, 32)), "CZYX")
    given = {"na": 1.4, "wavelength": (460, 610), "immersion": 1.515, "pixel_size": 0.1, "z_step": 0.3}
    for change in ({}, {"na": 1.0}):
        np.testing.assert_allclose(psf := psf_of(ne.open_stack(path), **change), psf_of(bare, **given | change))
    assert psf[0].max() > 1.4 * psf[1].max()


@pytest.mark.parametrize(
    ("scale", "settings", "message"),
    [
        ({}, OPTICS, "--pixel-size and --z-step"),
        ({"Y": 0.1, "X": 0.1}, OPTICS, "Give --z-step"),
        ({"Y": 352.8, "X": 352.8, "Z": 1}, OPTICS, "do not suit"),
        (VOLUME.scale, {"na": 1.2, "wavelength": 520}, "give --immersion"),
        (VOLUME.scale, {}, "Or give --psf"),
        (VOLUME.scale, OPTICS | {"immersion": "air"}, "not possible"),
        (VOLUME.scale, OPTICS | {"immersion": "honey"}, "refractive index"),
        (VOLUME.scale, OPTICS | {"wavelength": 0.52}, "nanometres"),
        (VOLUME.scale, OPTICS | {"wavelength": (500, 600)}, "2 values"),
        (VOLUME.scale, OPTICS | {"psf": TRUE}, "only one"),
        ({}, {"psf": np.ones((99, 3))}, "does not fit"),
        (VOLUME.scale, OPTICS | {"pinhole": 1}, "--microscope"),
        ({}, {"psf": np.ones(3)}, "2D or 3D"),
    ],
)
def test_what_is_missing_or_impossible_is_named(scale, settings, message):
    with pytest.raises(ne.InputError, match=message):
        psf_of(ne.Stack(VOLUME.data, "ZYX", scale), **settings)


def test_a_z_step_that_imagej_left_out_is_asked_for(tmp_path):
    metadata = {"axes": "ZYX", "unit": "um"}
    tifffile.imwrite(
        path := tmp_path / "a.tif", np.zeros((5, 9, 9), "u2"), imagej=True, metadata=metadata, resolution=(9, 9)
    )
    with pytest.raises(ne.InputError, match="Give --z-step"):
        psf_of(ne.open_stack(path), **OPTICS)
    assert psf_of(ne.open_stack(path), z_step=1, **OPTICS).ndim == 3


def test_another_kind_of_microscope_is_not_taken_for_widefield():
    with pytest.raises(ne.InputError, match="STED"):
        psf_of(with_optics(VOLUME, [Optics.from_metadata("STED")]), **OPTICS)


CONFOCAL = "LaserScanningConfocalMicroscopy"
PLANE = ne.Stack(np.zeros((48, 48)), "YX", VOLUME.scale)


def stated(mode=CONFOCAL, **facts):
    return Optics.from_metadata(mode, "Water", **{"na": 1.2, "wavelength": 520} | facts)


@pytest.mark.parametrize(
    ("optics", "given", "equivalent"),
    [
        (stated(excitation=880), {}, {"microscope": "two-photon", "excitation": 880}),
        (stated("", excitation=880), {}, {"microscope": "two-photon", "excitation": 880}),
        (stated(illumination="NonLinear"), {}, {"microscope": "two-photon"}),
        (stated(excitation=880, wavelength=0), {"wavelength": 520}, {"microscope": "two-photon", "excitation": 880}),
        (stated(excitation=880, wavelength=0), {"microscope": "two-photon"}, {"excitation": 880}),
        (stated(excitation=1040), {"microscope": "two-photon"}, {"excitation": 1040}),
        (stated(excitation=880), {"microscope": "confocal"}, {}),
        (stated(excitation=633), {}, {"microscope": "confocal"}),
        (stated("", pinhole_diameter=50), {}, {"microscope": "confocal"}),
        (stated("WideField", pinhole_diameter=50), {}, {}),
        (stated("WideField", illumination="Oblique", contrast="Fluorescence"), {}, {}),
        (stated(pinhole=1, pinhole_wavelength=580), {"pinhole": 2}, {"microscope": "confocal"}),
        (
            stated(pinhole=1, pinhole_wavelength=780, wavelength=0),
            {"wavelength": 520},
            {"microscope": "confocal", "pinhole": 1.5},
        ),
    ],
)
def test_the_file_s_facts_decide_the_microscope(optics, given, equivalent):
    found = psf_of(with_optics(VOLUME, [optics]), **given)
    np.testing.assert_allclose(found, psf_of(**OPTICS | given | equivalent), rtol=1e-5)


@pytest.mark.parametrize(
    ("optics", "cause"),
    [
        (stated(illumination="Transmitted", wavelength=0), "transmitted-light"),
        (stated("WideField", contrast="Phase"), "transmitted-light"),
        (stated("WideField", illumination="Oblique"), "transmitted-light"),
        (stated("SecondHarmonicGenerationImaging"), "second-harmonic"),
        (stated("MultiPhotonMicroscopy", excitation=920, wavelength=460), "second-harmonic"),
        (stated(excitation=1300), "three-photon"),
        (stated("WideField", excitation=920), "do not settle"),
        (stated("FluorescenceLifetime"), "do not settle"),
        (stated("SlitScanConfocal"), "slit"),
        (stated("STORM"), "single-molecule"),
        (stated("TIRF"), "TIRF"),
    ],
)
def test_a_channel_without_a_psf_is_named_and_can_be_left_as_it_is(optics, cause):
    stack = with_optics(ne.Stack(np.zeros((2, 9, 48, 48)), "CZYX", VOLUME.scale, ("GFP", "odd")), [stated(), optics])
    with pytest.raises(ne.InputError, match=f"odd.*{cause}.*--bead or --psf.*--wavelength of 0.*--microscope"):
        psf_of(stack)
    blurs, leaves = psf_of(stack, wavelength=(520, 0))
    assert blurs.max() < leaves.max() == 1


def test_one_plane_of_tirf_has_the_widefield_psf():
    np.testing.assert_array_equal(psf_of(with_optics(PLANE, [stated("TIRF")])), psf_of(PLANE, **OPTICS))


def test_an_unknown_one_of_unlike_channels_needs_its_microscope():
    with pytest.raises(ne.InputError, match="do not settle"):
        psf_of(with_optics(VOLUME, [stated(), stated(illumination="Transmitted")]))


def test_a_psf_s_axes_are_believed(tmp_path):
    scipy.io.savemat(tmp_path / "psf.mat", {"psf": np.moveaxis(TRUE, 0, -1)})
    for given in (tmp_path / "psf.mat", ne.Stack(TRUE[None, None], "TCZYX")):
        np.testing.assert_allclose(psf_of(psf=given), TRUE, atol=1e-7)
    with pytest.raises(ne.InputError, match="Z axis"):
        psf_of(ne.Stack(np.zeros((48, 48)), "YX"), psf=TRUE)


def bead_at(*places, shape=(31, 64, 64), widths=(2, 1.5, 1.5)):
    grid = np.indices(shape).T
    return white(300 + sum(2000 * np.exp(-(((grid - at) / widths) ** 2).sum(-1) / 2).T for at in places), 10)


def centred(psf, shape):
    padded = np.pad(psf, [(side, side) for side in shape])
    return padded[
        *(
            slice(size // 2 - side // 2, size // 2 + side // 2 + 1)
            for size, side in zip(padded.shape, shape, strict=True)
        )
    ]


def test_a_bead_is_freed_of_its_background_and_centred():
    image = bead_at((13.4, 20.5, 40.3), (15, 52, 10))
    image[3, 5, 5] = 60000
    found = centred(psf_of(ne.Stack(np.zeros((30, 48, 48)), "ZYX"), bead=image), TRUE.shape)
    assert found.sum() == pytest.approx(1, abs=0.01)
    assert rmse(found, TRUE) < 0.05 * rmse(TRUE, 0)


def test_a_widefield_bead_has_the_same_light_in_every_plane_and_a_confocal_one_has_not():
    image = ne.Stack(np.zeros((10, 48, 48)), "ZYX", {"Z": 0.25, "Y": 0.1, "X": 0.1})
    for microscope, is_even in (("widefield", True), ("confocal", False)):
        true = psf_of(image, microscope=microscope, **OPTICS)
        light = psf_of(image, bead=white(300 + 2000 * np.pad(true, 3) / true.max(), 10)).sum((1, 2))
        assert (light.min() > 0.9 * light.max()) == is_even


def test_a_bead_is_brought_to_the_image_s_voxels():
    bead = ne.Stack(bead_at((15, 30, 30), widths=(2, 3, 3)), "ZYX", {"Z": 0.3, "Y": 0.05, "X": 0.05})
    image = ne.Stack(np.zeros((30, 48, 48)), "ZYX", {"Z": 0.3, "Y": 0.1, "X": 0.1})
    assert rmse(centred(psf_of(image, bead=bead), TRUE.shape), TRUE) < 0.05 * rmse(TRUE, 0)
    assert psf_of(ne.Stack(np.zeros((48, 48)), "YX"), bead=bead).ndim == 2


@pytest.mark.parametrize(
    ("places", "message"),
    [([(99, 0, 0)], "No bead"), ([(15, 30, 30), (15, 30, 39)], "several"), ([(15, 0, 30)], "edge")],
)
def test_a_bead_that_cannot_serve_is_refused(places, message):
    with pytest.raises(ne.InputError, match=message):
        psf_of(bead=bead_at(*places))
