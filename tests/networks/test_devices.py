"""What a GPU needs. Only the tests marked `cuda` need one."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch._dynamo  # dispatch modes load this, and its triton crashes if Mesa has loaded another LLVM first
import torchgen
import yaml
from scenes import blobs, coloured, rmse, white
from torch.utils._python_dispatch import TorchDispatchMode

import napari_esure as ne
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.corrections import peaks
from napari_esure.corrections.noisy_pixels import NoisyPixels
from napari_esure.corrections.offsets import Offsets
from napari_esure.corrections.outliers import FaultyPixels, Outliers
from napari_esure.corrections.periodic import PeriodicGain
from napari_esure.corrections.ripple import Ripple
from napari_esure.data import arrays
from napari_esure.data.channel import Channel
from napari_esure.data.context import Context, Neighbourhood
from napari_esure.data.motion import Motion
from napari_esure.events import run_task
from napari_esure.inference.pipeline import gather_batches, restore_batch
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.model import load_starting_model
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.training import trainer
from napari_esure.training.fit import Fit, TrainingSource
from napari_esure.training.patches import Patches, read_training_planes

CLEAN = 100 * blobs(width=12) + 50
NOISY = white(CLEAN, 10)
KINDS = {
    "white": (NOISY, {}),
    "sure": (NOISY, {"method": "sure"}),
    "exact": (NOISY, {"divergence": "exact"}),
    "dncnn": (NOISY, {"network": "dncnn"}),
    "blind": (NOISY, {"blind": (15, 30)}),
    "coloured": (CLEAN + 10 * coloured(CLEAN.shape, 0.8), {}),
    "complex": (NOISY + 1j * white(CLEAN, 10, seed=2), {}),
    "stack": (white(np.stack([CLEAN] * 4), 10), {}),
    "counted stack": (np.random.default_rng(0).poisson(np.stack([CLEAN / 50] * 4)), {}),
    "speckle": (CLEAN * np.random.default_rng(0).gamma(4, 1 / 4, CLEAN.shape), {"noise": "speckle"}),
}
TRUTHS = {"complex": CLEAN * (1 + 1j), "counted stack": CLEAN / 50}  # where they are not CLEAN


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.dtypes, self.count = set(), set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.operations.add(operation.name().removeprefix("aten::"))
        self.count += 1
        self.dtypes.add(getattr(result, "dtype", None))
        return result


@pytest.fixture(scope="module")
def kernels():
    """The back ends of each operation, from the table that torch is built from."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_bytes(), yaml.CSafeLoader)}

    def of(name):
        delegate, own = entries[name].get("structured_delegate"), ", ".join(entries[name].get("dispatch", ()))
        return {*own.split(", "), *of(delegate)} if delegate else set((own or "Composite").split(", "))

    return of


@pytest.mark.parametrize("kind", KINDS)
def test_a_training_step_stays_on_its_device(kind, kernels, monkeypatch):
    """Tensors on torch's meta device have no values, so reading one back is an error."""
    image, options = KINDS[kind]
    settings, device = ne.Settings(steps=1, batch=1, device="cpu", **options), torch.device("meta")
    fit = Fit([TrainingSource(ne.Stack(image, "ZYX"[-image.ndim :]))], settings)
    run_task(fit.run())
    (analyses,), loss_function = fit.analyses, fit._trainer.loss_function
    patches = Patches(
        run_task(read_training_planes(analyses, [None], loss_function, torch.device("cpu"))),
        analyses,
        loss_function,
        device,
    )
    on_cpu = torch.Generator()
    monkeypatch.setattr(torch, "Generator", lambda device: on_cpu)  # the meta device has none
    take_step = trainer.Trainer(fit.denoiser.model, patches, loss_function, seed=0)._make_step(2)
    with Recording() as step:
        take_step()
    batch = patches.cut_held_out()
    assert (batch.neighbours is not None) == kind.endswith("stack")
    assert not (kind == "coloured" and batch.noise.is_white)
    assert "lift_fresh" not in step.operations  # a tensor made from a list, which has to be copied over
    assert torch.float64 not in step.dtypes
    on_mps = {name for name in step.operations if any(k == "MPS" or "Composite" in k for k in kernels(name))}
    assert step.operations == on_mps


def analysis_with_everything(shape, axes, dtype="u2", register=False):
    """Every kind of correction, a map of σ, and motion. The stack takes no memory."""
    stack = ne.Stack(np.broadcast_to(np.ones((), dtype), shape), axes, extras={"nodata": 0})
    noise, plane = PoissonGaussian(100.0, 10.0, gain=1.0), np.ones(shape[-2:])
    corrections = (
        NoisyPixels(noise=noise, excess=plane),
        PeriodicGain(gains=np.ones((2, 2)), offsets=np.zeros((2, 2))),
        Offsets(offsets=plane[:1], kind="column"),
        FaultyPixels(positions=np.array([[3, 4]])),
        Outliers(noise=noise, spared=plane > 1),
        Ripple(frequency=0.1, amplitude=1.0, width=shape[-1]),
    )
    motion = Motion(0, np.random.default_rng(0).normal(size=(shape[0], 2))) if axes == "TYX" else None
    context = Neighbourhood(motion=motion) if axes == "TYX" else Context()
    details = {"noise_map": NoiseMap(plane[None].astype("f4")), "motion": motion, "is_registered": register}
    return ChannelAnalysis(Channel(stack, corrections=corrections), (noise,), (noise,), context=context, **details)


def restore_on_meta(analysis, **delivery):
    predictor = Predictor(load_starting_model("unet", 1).to("meta"), analysis, **delivery)
    with Recording() as recording:
        for batch in gather_batches(predictor.iterate_parts(), get_part=lambda part: part):
            assert restore_batch(batch)[0].result.is_meta
    return recording


@pytest.mark.parametrize("axes", ["QYX", "TYX"])
def test_restoring_stays_on_its_device(axes, kernels):
    analysis = analysis_with_everything((70, 60, 50), axes, register=axes == "TYX")
    recording = restore_on_meta(analysis, passes=2, strength=0.5, with_residual=True)
    assert torch.float64 not in recording.dtypes
    on_mps = {name for name in recording.operations if any(k == "MPS" or "Composite" in k for k in kernels(name))}
    assert recording.operations == on_mps


@pytest.mark.parametrize(("axes", "most"), [("QYX", 100), ("TYX", 500)])
def test_a_gpu_restores_a_megapixel_in_few_operations(axes, most):
    analysis = analysis_with_everything((128, 512, 512), axes)
    outliers = tuple(each for each in analysis.channel.corrections if each.replaces_pixels)
    analysis = replace(analysis, channel=replace(analysis.channel, corrections=outliers))
    assert restore_on_meta(analysis).count < most * analysis.channel.pixels / 1e6


def test_the_way_that_never_looks_at_the_values_gives_the_same_pixels(denoiser, monkeypatch):
    """A GPU skips no work, and seeks outliers among a fixed number of candidates."""
    movie = white(np.stack([100 * blobs((64, 64))] * 6), 3)
    movie[2, 20:30, 5:15], movie[3, 40, 30:34], movie[4, 7, 9] = np.nan, 900, 700
    usual = denoiser.apply(movie, axes="TYX", passes=1)
    assert np.nanmax(usual) < 120
    for module in (arrays, peaks):
        monkeypatch.setattr(module, "is_on_host", lambda array: not arrays.is_tensor(array))
    np.testing.assert_allclose(denoiser.apply(movie, axes="TYX", passes=1), usual, atol=1e-3)


def test_bfloat16_does_not_band_a_high_ramp():
    ramp = white(np.tile(np.linspace(30000, 30100, 256), (64, 1)), 3).round()
    y = torch.tensor(ramp / 3, dtype=torch.float32)[None, None]
    model, noise = load_starting_model("unet", 1), BatchNoise.from_models([[Gaussian(0.0, 3.0)]])
    exact = model(y, noise)
    model.low_precision = True
    assert 0 < (model(y, noise) - exact).abs().max() < 0.1  # in σ; bfloat16 itself has steps of 64 there


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_trains_and_agrees_with_the_cpu(kind, tmp_path):
    image, options = KINDS[kind]
    clean = TRUTHS.get(kind, CLEAN)
    axes = "ZYX"[-image.ndim :]
    trained = ne.train(image, axes=axes, device="cuda", steps=150, **options)
    trained.save(tmp_path / "model")
    restored, noise = trained.apply(image, axes=axes), rmse(image, clean)
    assert rmse(restored, clean) < 0.6 * noise
    assert rmse(restored, ne.Denoiser.load(tmp_path / "model", device="cpu").apply(image, axes=axes)) < 0.01 * noise
