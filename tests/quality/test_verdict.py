import re

import numpy as np
import pytest
from scenes import blobs, camera, coloured, rmse, white

import napari_esure as ne
from napari_esure.events import run_task
from napari_esure.quality.verdict import Verdict

LINE = (
    r"(\w+): noise fell from (\S+) to about (\S+), like (\S+) times the exposure\. "
    r"Spots over \S+ keep at least 90% of their intensity; fainter ones are dimmed, "
    r"so measure those on the raw image\. "
    r"What was removed looks like noise\."
)


def test_each_channel_has_a_line_with_its_own_figures(denoiser, clean):
    truth = np.stack([clean, 30 * clean.T])
    noisy = white(truth, np.array([5, 400])[:, None, None])
    found = ne.examine(denoiser, ne.Stack(noisy, "CYX", channels=("GFP", "DAPI")), passes=1)
    lines = [re.fullmatch(LINE, line).groups() for line in repr(found).splitlines()]
    assert [line[0] for line in lines] == ["GFP", "DAPI"]
    for line, sigma, restored, true in zip(lines, (5, 400), found.restored, truth, strict=True):
        before, after, gain = map(float, line[1:])
        assert before == pytest.approx(sigma, rel=0.06)
        assert after == pytest.approx(rmse(restored, true), rel=0.25)
        assert gain == pytest.approx((before / after) ** 2, rel=0.15)


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
def test_lost_specimen_and_lost_light_are_told(denoiser, noisy, clean):
    restoration = run_task(denoiser.prepare(ne.Stack(noisy, "YX"), passes=1))
    flattened, dimmed = (
        Verdict.from_assessment(*run_task(restoration.assess(ne.Stack(result, "YX"))))
        for result in (0.5 * clean + 25, 0.965 * clean)
    )
    assert (flattened.is_doubtful, "holds some of the specimen" in flattened.text) == (True, True)
    assert "large regions is kept within 4%" in dimmed.details


def test_a_channel_without_an_estimate_leaves_the_others_theirs(denoiser, noisy, clean):
    speckled = (clean + 20) * np.random.default_rng(0).exponential(size=clean.shape)
    stack = ne.Stack(np.stack([noisy, speckled, 0 * clean]), "CYX")
    first, second, blank = ne.examine(denoiser, stack, passes=1).verdicts
    assert (first.error is None, second.error is None) == (False, True)
    assert re.match(r"it had speckle of \S+ looks?. What is left cannot be estimated. What was", second.text)
    assert second.reliable_above == {}
    assert "unchanged" in blank.text


@pytest.mark.parametrize("strength", [0, 0.5, 0.85])
def test_the_strength_mixes_the_input_back_in_and_the_error_follows(denoiser, noisy, clean, strength):
    found = ne.examine(denoiser, noisy, passes=1, strength=strength)
    expected = strength * denoiser.apply(noisy, passes=1) + (1 - strength) * noisy
    np.testing.assert_allclose(found.restored, expected, atol=1e-4)
    error, truth = found.verdicts[0].error, rmse(expected, clean)
    assert error.low < truth < error.high
    assert error.value == pytest.approx(truth, rel=0.1)
    assert np.sqrt(np.mean(found.error_map() ** 2)) == pytest.approx(truth, rel=0.15)


@pytest.mark.parametrize("strength", [-0.1, 70, np.nan])
def test_a_strength_is_a_share(denoiser, noisy, strength):
    with pytest.raises(ne.InputError, match="between 0"):
        denoiser.apply(noisy, strength=strength)


def test_marks_for_missing_pixels_survive_the_mixing(denoiser):
    image = white(100 * blobs((48, 48)), 10).astype(np.float32)
    image[5:9, 7] = -9999.1
    mixed = denoiser.apply(ne.Stack(image, "YX", extras={"nodata": image[5, 7]}), passes=1, strength=0.3)
    np.testing.assert_array_equal(mixed == image[5, 7], image == image[5, 7])


def test_a_sensor_s_pattern_that_is_mixed_back_in_counts_as_error(denoiser, clean):
    pattern = white(0 * clean, 20, 7)
    found = ne.examine(denoiser, white(clean, 5) + pattern, dark=pattern, passes=1, strength=0.5)
    assert found.verdicts[0].error.value == pytest.approx(rmse(found.restored, clean), rel=0.1)


def test_no_intensity_is_vouched_for_where_rounding_spoils_it(denoiser):
    counts = np.random.default_rng(0).poisson(0.35, (96, 96))
    (found,) = run_task(run_task(denoiser.prepare(ne.Stack(counts, "YX"), passes=1)).assess())
    assert ["Spots over" in Verdict.from_assessment(found, is_rounded=each).text for each in (False, True)] == [
        True,
        False,
    ]


def verdict_on(denoiser, noisy, result, **options):
    restoration = run_task(denoiser.prepare(ne.Stack(noisy, "YX"), ne.NoiseSettings(**options), passes=1))
    return Verdict.from_assessment(*run_task(restoration.assess(ne.Stack(result, "YX"))))


def test_the_verdict_says_what_each_correction_took(denoiser):
    photons = 10 + 30 * blobs()
    ripple = 12 * np.sin(2 * np.pi * (np.arange(128) / 7.3 + np.random.default_rng(0).random((128, 1))))
    image = camera(photons) + ripple
    image[64, 64] += 128 * 30
    (verdict,) = ne.examine(denoiser, image, passes=1).verdicts
    taken = dict(re.findall(r"(outliers|ripple).*?RMS (\S+)", verdict.text))
    assert float(taken["outliers"]) == pytest.approx(30, rel=0.1)
    assert float(taken["ripple"]) == pytest.approx(ripple.std(), rel=0.1)
    assert not verdict.is_doubtful
    assert verdict.error.high < 5


def test_a_specimen_that_is_removed_on_request_is_not_called_noise(denoiser):
    phases = np.random.default_rng(0).uniform(0, 7, 16).repeat(8)[:, None]
    stripes = 200 + 80 * np.cos(np.arange(128) / 2 + phases)
    found = ne.examine(denoiser, white(stripes, 10), passes=1, remove="ripple")
    (verdict,) = found.verdicts
    assert rmse(found.restored, stripes) > 50
    assert verdict.is_doubtful
    assert "looks like noise" not in verdict.text
    assert verdict.error is None


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
def test_a_faint_and_wide_loss_shows_in_the_residual(denoiser, clean):
    """It adds only 4% to the residual's variance."""
    lost = coloured(clean.shape, 5) * 2
    noisy = white(clean + lost, 10)
    assert not verdict_on(denoiser, noisy, clean + lost).is_doubtful
    assert verdict_on(denoiser, noisy, clean).is_doubtful


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
def test_a_residual_that_fits_a_wrong_sigma_but_resembles_the_result_is_not_called_noise(denoiser):
    grain = 20 * coloured((128, 128), 0.7)
    verdict = verdict_on(denoiser, 100 + white(grain, 2), 100 + grain / 2, sigma=30)
    assert "holds some of the specimen" in verdict.text
