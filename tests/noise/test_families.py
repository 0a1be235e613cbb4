import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scenes import blobs, rmse, white

import napari_esure as ne
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.poisson_gaussian import PoissonGaussian


@pytest.mark.parametrize("gain", [0, 1e-4, 0.3, 3])
def test_stabilising_can_be_undone(gain):
    noise, y = (
        BatchNoise.from_models([[PoissonGaussian(0, 1, gain=gain)]]),
        torch.linspace(-20, 200, 500).view(1, 1, 1, -1),
    )
    torch.testing.assert_close(noise.unstabilise(noise.stabilise(y)), y, atol=1e-3, rtol=1e-4)


def test_a_new_family_needs_only_its_module_and_its_name(tmp_path):
    """In a copy of the package: noise whose variance grows as the root of the brightness."""
    package = Path(shutil.copytree(Path(ne.__file__).parent, tmp_path / "napari_esure"))
    listed = (package / "settings.py").read_text("utf-8").replace('"rician"]', '"rician", "root"]')
    (package / "settings.py").write_text(listed, "utf-8")
    shutil.copy(Path(__file__).with_name("root.py"), package / "noise")
    clean = 400 * blobs() + 20
    np.save(tmp_path / "a.npy", white(clean, 3 * clean**0.25))
    lines = ["denoise a.npy -o b.npy --noise root --steps 2 --save-model m --report r.html", "apply m a.npy -o c.npy"]
    for line in lines:
        subprocess.run([sys.executable, "-m", "napari_esure", *line.split()], cwd=tmp_path, check=True)
    assert "root noise of 3" in (tmp_path / "r.html").read_text("utf-8")
    assert rmse(np.load(tmp_path / "c.npy"), clean) < 7


def test_a_parameter_may_be_a_map():
    gains = np.linspace(0, 0.5, 12).reshape(3, 4)
    noise, y = (
        BatchNoise.from_models([[PoissonGaussian(0, 1, gain=gains)], [PoissonGaussian(0, 1, gain=0.25)]]),
        torch.full((2, 1, 3, 4), 2.0),
    )
    np.testing.assert_allclose(noise.variance(y)[:, 0], [1 + 2 * gains, np.full((3, 4), 1.5)], rtol=1e-6)
