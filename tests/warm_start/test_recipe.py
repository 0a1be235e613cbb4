"""The recipe for the starting weights, at a small size on the processor."""

import pytest
import torch
import torch._dynamo  # torch's Adam loads this, and its triton crashes if Mesa has loaded another LLVM first
from safetensors.torch import load_file

from napari_esure.networks import model
from napari_esure.noise.estimation.network import NoiseEstimator
from warm_start import on_processor
from warm_start.__main__ import main
from warm_start.banks import fill_banks
from warm_start.recipe import ESTIMATOR_FILE, PLANES_FILE, STACKS_FILE
from warm_start.synthesis.noise import add_noise
from warm_start.synthesis.sampler import Sampler
from warm_start.synthesis.sources import make_sources
from warm_start.training.denoiser import PLANES, STACKS, TASKS, DenoiserTrainer
from warm_start.training.estimator import EstimatorTrainer, measure_noise
from warm_start.training.trainer import WARM_UP_STEPS, BatchSize, Step

CPU = torch.device("cpu")
SMALL = BatchSize(patches=2, side=32)
PATCH_AXES = (1, 2, 3)


@pytest.fixture(scope="module")
def sources():
    return make_sources(fill_banks(1, seed=0), row_count=64, seed=0)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def copy_weights(trainer):
    return {name: weight.clone() for name, weight in trainer.collect_weights().items()}


def test_the_command_writes_new_weights_that_the_package_loads(sources, tmp_path, monkeypatch):
    monkeypatch.setattr(on_processor, "fill_banks", lambda count, seed: sources.banks)  # making scenes is slow
    folder = tmp_path / "weights"
    main([str(folder), "--cpu-steps", "1"])

    for constant, name, for_stacks in (
        ("SHIPPED_FOR_PLANES", PLANES_FILE, False),
        ("SHIPPED_FOR_STACKS", STACKS_FILE, True),
    ):
        assert (folder / name).stat().st_size == getattr(model, constant).stat().st_size
        before = [model.load_starting_model("unet", components, for_stacks=for_stacks) for components in (1, 2, 3)]
        monkeypatch.setattr(model, constant, folder / name)
        for old in before:
            new = model.load_starting_model("unet", old.components, for_stacks=for_stacks)
            change = (new.body.before.first.weight - old.body.before.first.weight).abs().max()
            assert 0 < change < 0.01
    NoiseEstimator().load_state_dict(load_file(folder / ESTIMATOR_FILE))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([".", "--cpu-steps", "1"], "exists already"),
        (["new", "--cpu-steps", "0"], "at least 1"),
        (["new", "--cpu-steps", "1", "--start", "."], f"has no {PLANES_FILE}"),
        (["new"], "no CUDA device"),
    ],
)
def test_the_command_refuses_before_it_writes(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("curriculum", "task"),
    [pytest.param(PLANES, task, id=f"planes-{task}") for task in PLANES.task_probabilities]
    + [pytest.param(STACKS, task, id=f"stacks-{task}") for task in STACKS.task_probabilities],
)
def test_each_task_trains_the_layers_that_it_uses(curriculum, task, sources):
    trainer = DenoiserTrainer(curriculum, sources, model.SHIPPED_FOR_PLANES, peak_rate=0.005, batch_size=SMALL)
    before = copy_weights(trainer)
    for orientations in ((0,), (0, 6)):
        trainer.advance_schedule(0)
        trainer.take_step(Step(task, orientations))

    after = trainer.collect_weights()
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    kind, shape = task.split()
    ends = {"complex": "2", "colour": "3"}.get(kind, "1")
    assert changed == ({"body", ends, "fusion"} if shape == "stack" else {"body", ends})
    assert trainer.loss_sum.isfinite()
    assert all(weight.isfinite().all() for weight in after.values())


def make_untrained_denoiser(sources, _):
    trainer = DenoiserTrainer(PLANES, sources, model.SHIPPED_FOR_PLANES, peak_rate=0.01, batch_size=SMALL)
    trainer.models[1].load_state_dict(model.Model("unet", 1).state_dict())
    return trainer


def make_untrained_estimator(sources, folder):
    return EstimatorTrainer(sources, folder / ESTIMATOR_FILE, peak_rate=0.01, batch_size=SMALL)


@pytest.mark.parametrize("optimiser", ["Muon", "Adam"])
@pytest.mark.parametrize("make_trainer", [make_untrained_denoiser, make_untrained_estimator])
def test_each_optimiser_alone_lowers_the_loss_of_a_batch(make_trainer, optimiser, sources, tmp_path, monkeypatch):
    trainer = make_trainer(sources, tmp_path)
    if optimiser == "Muon":
        monkeypatch.setattr(trainer.optimiser.adam, "step", lambda: None)
    else:
        monkeypatch.setattr(trainer.optimiser.muon, "step", lambda learning_rate: None)
    trainer.step_count = WARM_UP_STEPS
    losses = []
    for _ in range(5):
        torch.manual_seed(1)
        trainer.advance_schedule(0)
        trainer.take_step(trainer.list_steps()[0])
        losses.append(float(trainer.loss_sum))
        trainer.loss_sum.zero_()
    assert losses[-1] < 0.97 * losses[0]


def test_the_learning_rate_warms_up_and_then_falls_linearly(sources):
    trainer = DenoiserTrainer(PLANES, sources, model.SHIPPED_FOR_PLANES, peak_rate=1, batch_size=SMALL)
    rates = []
    for index in range(1001):
        trainer.advance_schedule(index / 1000)
        rates.append(float(trainer.optimiser.learning_rate))
    assert [rates[index] for index in (0, 99, 500, 1000)] == pytest.approx([0.005, 0.5, 0.503, 0.003])


def test_two_orientations_come_only_late_and_every_chosen_step_has_a_graph(sources):
    trainer = DenoiserTrainer(STACKS, sources, model.SHIPPED_FOR_PLANES, peak_rate=1, batch_size=SMALL)
    early = {trainer.choose_step(0.8) for _ in range(200)}
    late = {trainer.choose_step(0.9) for _ in range(200)}
    assert {step.orientations for step in early} == {(0,)}
    assert early | late == set(trainer.list_steps())


@pytest.mark.parametrize("task", TASKS)
def test_the_noise_has_the_variance_that_the_network_is_told(task, sources):
    batch = TASKS[task](Sampler(32, 32, CPU), sources)
    variance = batch.noise.variance(batch.clean) * (1 + batch.noise.stripe_fraction)
    # Dividing pixel by pixel also checks how the variance goes with brightness, and with a map.
    ratios = ((batch.noisy - batch.clean).square() / variance).mean(PATCH_AXES)
    assert ratios.median() == pytest.approx(1, abs=0.08)
    assert ratios.quantile(0.1) > 0.7
    assert ratios.quantile(0.9) < 1.3


def test_the_noise_has_the_correlation_that_the_network_is_told(sources):
    scene = torch.ones(64, 1, 72, 72)
    batch = add_noise(Sampler(64, 64, CPU), sources.kernels, scene, photon_probability=0, correlated_probability=1)
    noise = batch.noisy - batch.clean
    noise = noise / noise.std(PATCH_AXES, keepdim=True)
    has_no_stripes = batch.noise.stripe_fraction.flatten() == 0
    told = [*batch.noise.conditioning.lag_one.T, *batch.noise.conditioning.lag_two.T]
    for correlation, lag in zip(told, [(1, 0), (0, 1), (2, 0), (0, 2)], strict=True):
        measured = (noise * noise.roll(lag, (2, 3))).mean(PATCH_AXES)
        errors = (measured - correlation)[has_no_stripes]
        assert measured.std() > 0.1
        assert errors.abs().quantile(0.9) < 0.06


@pytest.mark.parametrize("photon_probability", [0, 1])
def test_a_mean_of_frames_has_so_much_less_variance(photon_probability, sources):
    frame_counts = torch.tensor([1.0, 16.0])[:, None, None]
    batch = add_noise(
        Sampler(32, 32, CPU),
        sources.kernels,
        torch.ones(32, 2, 40, 40),
        photon_probability=photon_probability,
        correlated_probability=0.5,
        frame_counts=frame_counts,
    )
    variances = (batch.noisy - batch.clean).square().mean((2, 3))
    assert (variances[:, 0] / variances[:, 1]).median() == pytest.approx(16, rel=0.1)


def test_exposures_reveal_their_noise_and_not_their_scene():
    scene = 100 * torch.rand(8, 1, 96, 96)
    variance, spectrum = measure_noise(scene + 3 * torch.randn(8, 4, 96, 96))
    assert variance.mean() == pytest.approx(9, rel=0.02)
    assert torch.allclose(spectrum.mean(0), torch.tensor(1.0), atol=0.25)
