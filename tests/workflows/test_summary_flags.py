"""What the summary of a batch measures on one result, and which results it flags."""

import base64

import imagecodecs
import numpy as np
import pytest
from scenes import blobs, camera, spots, white

import napari_esure as ne
from napari_esure.data import sample_images
from napari_esure.events import run_task
from napari_esure.results.outcome import restore_and_assess
from napari_esure.workflows.summary.describing import describe_outcome
from napari_esure.workflows.summary.table import Record, make_rows, pool_errors

SHAPE = (96, 96)
BACKGROUND = np.full(SHAPE, 3.0)  # photons


@pytest.fixture
def describe(denoiser):
    def describe(data, axes="YX", warnings=(), channels=(), strength=1.0):
        stack = ne.Stack(data, axes, channels=channels, name="field")
        restoration = run_task(denoiser.prepare(stack, passes=1, strength=strength), lambda _: None)
        return describe_outcome(run_task(restore_and_assess(restoration, effort=0), lambda _: None), warnings)

    return describe


def list_concerns(figures):
    return [row.concerns for row in make_rows([Record({"name": "field"}, channels=figures["channels"])])]


def make_channel(**changes):
    figures = {"name": "", "kind": "GFP", "pixels": 1000, "noise": 5.0, "error": None, "brightness": 150.0}
    figures |= {"contrast": 100.0, "prominence": 80.0, "averaged_planes": 1, "saturated": 0.0}
    return figures | {"lost_specimen": False, "warnings": []} | changes


def find_flagged(channels):
    records = [Record({"name": str(number)}, channels=[channel]) for number, channel in enumerate(channels)]
    return {int(row.name): " ".join(row.reasons) for row in make_rows(records) if row.flags}


def vignetted():
    y, x = np.mgrid[-1:1:96j, -1:1:96j]
    return camera(500 * np.exp(-0.25 * (y**2 + x**2)))


def with_hot_pixels():
    image = camera(BACKGROUND)
    image[[10, 40, 77], [80, 33, 5]] += 400
    return image


EMPTY_FIELDS = {
    "camera": lambda: camera(BACKGROUND),
    "vignetted": vignetted,
    "hot pixels": with_hot_pixels,
    "sparse photons": lambda: np.random.default_rng(0).poisson(0.1, SHAPE),
}


@pytest.mark.parametrize("field", EMPTY_FIELDS)
def test_a_field_without_a_specimen_is_empty(describe, field):
    assert list_concerns(describe(EMPTY_FIELDS[field]())) == [["empty"]]


def test_noise_that_is_blended_back_is_no_specimen(describe):
    assert list_concerns(describe(camera(BACKGROUND), strength=0.1)) == [["empty"]]


def test_one_small_spot_is_a_specimen(describe):
    spot = spots(SHAPE, [(30, 60)])
    assert list_concerns(describe(camera(BACKGROUND + 15 * spot / spot.max()))) == [[]]


def test_a_specimen_in_one_plane_of_a_stack_is_found(describe):
    photons = np.stack([BACKGROUND] * 7)
    photons[1] += 30 * blobs(SHAPE)
    assert "empty" not in list_concerns(describe(camera(photons), "ZYX"))[0]


@pytest.mark.parametrize("ceiling", [200, 10_000])
def test_the_saturated_fraction_is_that_of_the_pixels_at_the_ceiling(describe, ceiling):
    image = np.minimum(camera(BACKGROUND + 60 * blobs(SHAPE)).round(), ceiling).astype(np.uint16)
    figures = describe(image)
    assert figures["channels"][0]["saturated"] == pytest.approx(np.mean(image == ceiling))
    assert ("saturated" in list_concerns(figures)[0]) == (ceiling == 200)


def test_a_channel_that_is_saturated_all_over_is_not_called_empty(describe):
    image = np.stack([camera(30 * blobs(SHAPE)), np.full(SHAPE, 4095), np.zeros(SHAPE)]).astype(np.uint16)
    figures = describe(image, "CYX")
    rows = make_rows([Record({"name": "field"}, channels=figures["channels"])])
    assert {row.number: row.concerns for row in rows} == {0: [], 1: ["saturated"], 2: ["empty"]}


def test_a_warning_goes_to_its_channel_or_to_all(describe):
    image = camera(30 * np.stack([blobs(SHAPE), blobs(SHAPE, seed=1)]))
    warnings = ["field, GFP 2: odd noise.", "field was read oddly.", "field was read oddly."]
    channels = describe(image, "CYX", warnings, ("GFP", "GFP 2"))["channels"]
    assert [each["warnings"] for each in channels] == [warnings[1:2], ["odd noise.", "field was read oddly."]]


def split_thumbnail(figures):
    return np.split(imagecodecs.jpeg8_decode(base64.b64decode(figures["thumbnails"][0])), 2, axis=1)


def test_a_thumbnail_keeps_the_noise_of_a_large_field_at_one_contrast(describe):
    clean = np.zeros((512, 512))
    clean[:, 256:] = 200
    before, after = split_thumbnail(describe(white(clean, 10)))
    assert before.shape == (128, 128)
    step = before[:, 72:].mean() - before[:, :56].mean()
    assert before[:, :56].std() > 0.5 * step * 10 / 200  # averaging would leave 0.25
    assert after[:, :56].std() < 0.3 * before[:, :56].std()
    assert after[:, 72:].mean() == pytest.approx(before[:, 72:].mean(), abs=8)


def test_an_empty_field_is_not_stretched_into_a_specimen(describe):
    _, after = split_thumbnail(describe(camera(BACKGROUND)))
    assert after.max() < 50


def with_gaps():
    image = white(100 * blobs(SHAPE), 10)
    image[:20] = np.nan
    image[50, 50] = 3e38
    return ne.Stack(image, "YX")


OTHER_KINDS = {
    "complex": lambda: sample_images.make_complex_rf(64).noisy,
    "speckle": lambda: sample_images.make_speckled_radar(96).noisy,
    "RGB": lambda: ne.Stack(white(100 * np.stack([blobs(SHAPE, seed) for seed in range(3)], -1), 10), "YXS"),
    "gaps": with_gaps,
    "thin": lambda: ne.Stack(white(100 * blobs((600, 9)), 5), "YX"),
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_of_image_get_finite_figures_and_a_thumbnail(kind):
    stack = OTHER_KINDS[kind]()
    denoiser = ne.train(stack, steps=1, device="cpu")
    restoration = run_task(denoiser.prepare(stack, passes=1), lambda _: None)
    figures = describe_outcome(run_task(restore_and_assess(restoration, effort=0), lambda _: None), [])
    for channel in figures["channels"]:
        assert all(0 < channel[key] < 1e9 for key in ("noise", "brightness", "contrast", "shown_range"))
    assert not any({"empty", "saturated"} & set(concerns) for concerns in list_concerns(figures))
    assert split_thumbnail(figures)[1].std() > 5


@pytest.mark.parametrize("count", [3, 4, 24])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"contrast": 20.0}, "contrast is only 20% of the usual"),
        ({"brightness": 900.0}, "brightness is 6 times the usual"),
        ({"noise": 15.0}, "noise is 3 times the usual"),
    ],
)
def test_the_one_file_that_is_unlike_the_rest_is_flagged(count, change, words):
    flagged = find_flagged([make_channel(**change)] + [make_channel()] * (count - 1))
    assert list(flagged) == [0]
    assert words in flagged[0]


UNREMARKABLE_BATCHES = {
    "tight": [make_channel()] * 20 + [make_channel(contrast=60.0, noise=7.0)],
    "two files": [make_channel(), make_channel(contrast=10.0)],
    "two populations": [make_channel()] * 14 + [make_channel(contrast=2000.0)] * 7,
    "a dose series": [make_channel(contrast=20 * 1.5**step) for step in range(12)],
    "another stain": [make_channel()] * 9 + [make_channel(kind="DAPI", contrast=5000.0)],
    "around zero": [make_channel(brightness=value) for value in (-0.2, 0.001, 0.01, 0.02, 3.0)],
}


@pytest.mark.parametrize("batch", UNREMARKABLE_BATCHES)
def test_ordinary_variation_is_not_flagged(batch):
    assert not find_flagged(UNREMARKABLE_BATCHES[batch])


def test_empty_fields_do_not_set_what_is_usual():
    empty = make_channel(contrast=0.5, prominence=0.5)
    flagged = find_flagged([make_channel()] * 3 + [empty] * 9)
    assert flagged == dict.fromkeys(range(3, 12), "No specimen shows above the noise.")


def test_errors_are_pooled_by_their_squares_unless_most_are_missing():
    def with_error(value, pixels):
        return make_channel(pixels=pixels, error={"value": value, "low": value / 2, "high": 2 * value, "peak": value})

    estimated = [with_error(1, 3000), with_error(3, 1000)]
    error = pool_errors([*estimated, make_channel()])
    assert (error.value**2, error.low**2, error.high**2, error.peak) == pytest.approx((3, 0.75, 12, 3))
    assert pool_errors([*estimated, make_channel(pixels=4000)]) is None
