import json
from typing import get_type_hints

import numpy as np
import pytest
from scenes import blobs, white

import napari_esure as ne
from napari_esure.keywords import NoiseKeywords, ReconstructionKeywords, TrainingKeywords

CLEAN = 100 * blobs((48, 48))
NOISY = white(CLEAN, 10)


def test_a_channel_keeps_the_settings_that_its_entry_does_not_name():
    settings = ne.NoiseSettings(speckle_scale="db", by_channel='[{"looks": 3}]').for_channel(0)
    assert (settings.speckle_scale, settings.looks) == ("db", 3)


@pytest.mark.parametrize(
    "settings",
    [{"sigma": -1}, {"sigma": np.nan}, {"gain": 1, "looks": 2}, {"noise": "pink"}, {"blind": 3}, {"by_channel": "{"}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ne.InputError):
        ne.Settings(**settings)


@pytest.mark.parametrize(
    "figures", [{"sigma": 1e300}, {"sigma": 1e30}, {"sigma": 1e-30}, {"gain": 1e30}, {"stripes": (1e30, 0)}]
)
def test_an_absurd_figure_is_refused(figures):
    with pytest.raises(ne.InputError, match=r"between|out of all proportion"):
        ne.denoise(NOISY, steps=1, **figures)


@pytest.mark.parametrize(
    ("keywords", "settings"),
    [
        (NoiseKeywords, ne.NoiseSettings),
        (TrainingKeywords, ne.Settings),
        (ReconstructionKeywords, ne.ReconstructionSettings),
    ],
)
def test_an_editor_is_shown_every_setting(keywords, settings):
    wider = {"wavelength", "excitation", "offset", "immersion"}  # a plain number serves too
    offered, defined = (
        {n: n in wider or hint for n, hint in get_type_hints(kind).items()} for kind in (keywords, settings)
    )
    assert offered == defined


@pytest.mark.parametrize("told", [{"ignore": "ripple,outliers"}, {"keep_outliers": True}])
def test_a_fault_is_not_both_removed_and_left_alone(told):
    with pytest.raises(ne.InputError, match="outliers cannot be both"):
        ne.Settings(remove="outliers", **told)
    # What is said last, or of one channel, outranks the rest.
    assert ne.Settings(**told).for_other_data(ne.NoiseSettings(remove="outliers")).removes("outliers")
    assert not ne.Settings(remove="outliers").for_other_data(ne.NoiseSettings(**told)).removes("outliers")
    by_channel = ne.Settings(remove="outliers", by_channel=json.dumps([{}, told]))
    assert [by_channel.for_channel(number).removes("outliers") for number in range(3)] == [True, False, True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("number", [np.float16, np.float32, np.uint8])
def test_a_numpy_number_is_checked_without_overflow(number):
    assert ne.NoiseSettings(sigma=number(3)).sigma == 3
    with pytest.raises(ne.InputError, match="positive"):
        ne.NoiseSettings(gain=number(0))
