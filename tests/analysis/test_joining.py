"""Which channels are denoised together, and what is found out about them."""

import numpy as np
import pytest
from scenes import blobs, coloured, rmse, white
from spectra import counted, dyes

import napari_esure as ne
from napari_esure.analysis.auxiliary import NO_AUXILIARY_INPUTS
from napari_esure.analysis.joint.pipeline import analyse_for_denoising
from napari_esure.analysis.joint.result import JointAnalysis
from napari_esure.data.spectral import SpectralAxis
from napari_esure.events import Notice, run_task
from napari_esure.noise.autocorrelation import correlation_at

NOISY = white(50 * dyes(), 10)


def analyse(stack, **settings):
    """Return the joint analyses, of which there are none if each channel is alone, and the notices."""
    events = []
    task = analyse_for_denoising(stack, ne.NoiseSettings(**settings), NO_AUXILIARY_INPUTS, None)
    joint = [each for each in run_task(task, events.append) if isinstance(each, JointAnalysis)]
    return joint, [event for event in events if isinstance(event, Notice)]


@pytest.mark.parametrize(
    ("axes", "joint", "is_joined"),
    [
        ("CYX", "auto", True),
        ("CYX", "none", False),
        ("QYX", "auto", False),
        ("QYX", "Q", True),
        ("TYX", "auto", False),
        ("TYX", "T", True),
        ("ZYX", "auto", False),
    ],
)
def test_only_channels_are_joined_unasked(axes, joint, is_joined):
    assert bool(analyse(ne.Stack(NOISY, axes), joint=joint)[0]) == is_joined


def test_an_axis_that_the_file_names_is_joined_unasked():
    (analysis,), _ = analyse(ne.Stack(NOISY, "QYX").with_spectral_axis(SpectralAxis(0, "lifetime")))
    assert analysis.basis.rank == 3


@pytest.mark.parametrize("count", [2, 3, 4, 5, 7])
def test_a_few_stains_are_never_joined_even_if_they_colocalise_wholly(count):
    assert not analyse(ne.Stack(white(np.stack([100 * blobs((64, 64))] * count), 10), "CYX"))[0]


def test_many_unrelated_stains_are_not_joined():
    stains = np.stack([100 * blobs((64, 64), seed, width=2) for seed in range(10)])
    joint, notices = analyse(ne.Stack(white(stains, 10), "CYX"))
    assert not joint
    assert "too little in common" in notices[0].text


@pytest.mark.parametrize("seeds", [(0, 1, 2, 3), (0, 0, 0, 1)])
def test_blank_channels_do_not_get_a_few_stains_joined(seeds):
    stains = [100 * blobs((64, 64), seed, width=2) for seed in seeds]
    assert not analyse(ne.Stack(white(np.concatenate([stains, np.zeros((4, 64, 64))]), 10), "CYX"))[0]


def test_copies_of_one_channel_are_not_joined():
    joint, notices = analyse(ne.Stack(np.stack([NOISY[5]] * 8), "CYX"))
    assert not joint
    assert "copies of each other" in notices[0].text


def test_an_axis_that_is_not_there_is_refused():
    with pytest.raises(ne.InputError, match="no planes along Z"):
        analyse(ne.Stack(NOISY, "CYX"), joint="Z")


def test_each_channel_gets_its_own_noise():
    sigmas = np.geomspace(2, 40, 16)
    (analysis,), _ = analyse(ne.Stack(white(50 * dyes(), sigmas[:, None, None]), "CYX"))
    assert analysis.basis.sigmas == pytest.approx(sigmas, rel=0.15)


def test_very_sparse_counts_are_joined():
    assert analyse(ne.Stack(counted(0.01 * dyes(128, (48, 48))), "CYX"))[0]


def test_the_noise_of_counts_follows_their_brightness():
    (analysis,), notices = analyse(ne.Stack(counted(3 * dyes()), "CYX"))
    photon_values = analysis.basis.slopes * analysis.basis.scales
    assert np.median(photon_values) == pytest.approx(1, rel=0.1)
    assert not any(notice.warning for notice in notices)


@pytest.mark.parametrize(("width", "expected"), [(0, 0), (0.7, 0.6)])
def test_the_correlation_of_the_noise_is_told_from_that_of_a_texture(width, expected):
    clean = 50 * dyes() * (1 + 0.2 * coloured((96, 96), 0.7, seed=7))
    (analysis,), _ = analyse(ne.Stack(clean + 3 * coloured(clean.shape, (0, width, width)), "CYX"))
    lags = analysis.eigenimage_analyses[0].noise[0].autocorrelation
    assert correlation_at(lags, 0, 1) == pytest.approx(expected, abs=0.1)
    assert analysis.basis.rank == 3


def test_a_fine_texture_is_kept_with_a_warning_and_not_taken_for_noise(denoiser):
    clean = 50 * dyes() * white(np.ones((96, 96)), 0.1, seed=7)
    noisy = white(clean, 1)
    with pytest.warns(ne.DenoisingWarning, match="share a fine grain"):
        restored = denoiser.apply(noisy, axes="CYX", passes=1)
    assert rmse(restored, clean) < 0.6 * rmse(noisy, clean)
