import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from scenes import blobs, white

import napari_esure as ne
from napari_esure.inference.block_size import BlockSize
from napari_esure.networks.model import Model, load_starting_model
from napari_esure.training.patches import Patches

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # one of pytest-xdist's processes, which have a core each
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # for the scripts that tests start


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def clean():
    return 100 * blobs()


@pytest.fixture(scope="session")
def noisy(clean):
    return white(clean, 10).astype(np.float32)


@pytest.fixture(scope="session")
def denoiser(noisy):
    return ne.train(noisy, steps=3, device="cpu")


@pytest.fixture(scope="session")
def restored_noisy(denoiser, noisy):
    """What three steps of training make of `noisy` in one pass, which the starting weights do not."""
    restored = denoiser.apply(noisy, passes=1)
    untrained = replace(denoiser, model=load_starting_model("unet", 1)).apply(noisy, passes=1)
    assert np.abs(restored - untrained).max() > 0.1
    return restored


@pytest.fixture
def drawn(monkeypatch):
    """The batches that training takes its steps on. They are in units of the noise."""
    batches, draw = [], Patches.draw
    monkeypatch.setattr(Patches, "draw", lambda *arguments: batches.append(draw(*arguments)) or batches[-1])
    return batches


@pytest.fixture(scope="session")
def model_path(denoiser, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    denoiser.save(path)
    return path


@pytest.fixture
def with_blocks(monkeypatch):
    """Sets the longest side of a tile, and the pixels of a block."""
    return lambda side, pixels: monkeypatch.setattr(BlockSize, "for_device", lambda *_: BlockSize(side, pixels))


@pytest.fixture
def network_calls(monkeypatch):
    """The shape of each batch that a network is given."""
    shapes, forward = [], Model.forward
    monkeypatch.setattr(Model, "forward", lambda model, y, *rest: shapes.append(y.shape) or forward(model, y, *rest))
    return shapes


@pytest.fixture
def with_threads():
    """Sets how many torch has, which is also the most lanes."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
