import numpy as np
import pytest
from scenes import blobs, rmse, white

import napari_esure as ne
from napari_esure.events import Notice, finish


def heard(work):
    events = []
    return finish(work, events.append), events


def test_a_high_ramp_does_not_band(denoiser):
    ramp = np.tile(np.linspace(30000, 30100, 256), (64, 1))
    assert rmse(denoiser.apply(white(ramp, 3).round().astype(np.uint16), passes=1), ramp) < 0.8


def test_a_strong_signal_unlike_any_seen_is_not_made_worse(denoiser):
    echoes = 3000 * blobs((96, 96)) * np.sin(1.6 * np.arange(96)[:, None] + 9 * blobs((96, 96), seed=3))
    with pytest.warns(ne.DenoisingWarning, match="the data show"):
        assert rmse(denoiser.apply(white(echoes, 1), sigma=1, passes=1), echoes) < 1.1


def test_a_model_adapts_to_other_noise(clean, denoiser):
    restoration, events = heard(denoiser.prepare(ne.Stack(white(50 * clean, 100), "YX"), passes=1))
    assert any("adapts" in event.text for event in events if isinstance(event, Notice))
    assert rmse(finish(restoration.to_array()), 50 * clean) < 60
