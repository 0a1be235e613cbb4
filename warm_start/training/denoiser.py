"""Supervised training of the denoisers, for grey, complex and RGB images at once."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.networks.model import Model
from warm_start.synthesis import planes, stacks
from warm_start.synthesis.noise import Batch
from warm_start.synthesis.sources import Sources
from warm_start.training.optimiser import GraphableOptimiser
from warm_start.training.trainer import BatchSize, Step, Trainer

TASKS = {
    "grey plane": planes.make_grey_planes,
    "mapped plane": planes.make_mapped_planes,
    "colour plane": planes.make_colour_planes,
    "complex plane": planes.make_complex_planes,
    "speckled plane": planes.make_speckled_planes,
    "grey stack": stacks.make_grey_stacks,
    "complex stack": stacks.make_complex_stacks,
    "colour stack": stacks.make_colour_stacks,
}
COMPONENT_COUNTS = (1, 2, 3)  # grey, complex and RGB
HUBER_DELTA = 6  # σ; larger errors count linearly, so that a rare one does not rule a step
MSE_FLOOR = 0.01  # σ²; keeps the gradient of a nearly perfect patch finite
# Late in the schedule the commonest task is restored in two orientations, and their difference is penalised. One pass
# then comes near the mean of eight.
CONSISTENCY_FROM = 0.85  # of the schedule
CONSISTENCY_WEIGHT = 1.8  # 1 would be the plain error of each orientation
SECOND_ORIENTATIONS = (6, 1)  # a quarter turn, and a flip


class Curriculum(NamedTuple):
    """What one of the shipped denoisers is trained on."""

    task_probabilities: dict[str, float]
    batch_size: BatchSize
    loss_exponent: float  # of each patch's error; a low one makes the patches with little error count
    always_has_context: bool  # only then can Muon train the layers that weigh the context


PLANES = Curriculum(
    task_probabilities={
        "grey plane": 0.68,
        "mapped plane": 0.04,
        "colour plane": 0.09,
        "complex plane": 0.08,
        "speckled plane": 0.07,
        "grey stack": 0.03,
        "complex stack": 0.005,
        "colour stack": 0.005,
    },
    batch_size=BatchSize(patches=48, side=88),
    loss_exponent=0.35,
    always_has_context=False,
)
STACKS = Curriculum(
    task_probabilities={"grey stack": 0.88, "complex stack": 0.07, "colour stack": 0.05},
    batch_size=BatchSize(patches=40, side=88),
    loss_exponent=0.25,
    always_has_context=True,
)


class DenoiserTrainer(Trainer):
    """Trains a model for each number of components. They share all but their first and last layers."""

    def __init__(
        self, curriculum: Curriculum, sources: Sources, start: Path, peak_rate: float, batch_size: BatchSize | None
    ) -> None:
        self.curriculum = curriculum
        self.commonest_task = max(curriculum.task_probabilities, key=curriculum.task_probabilities.__getitem__)
        self.models = _load_models(start, sources.banks.device)
        grey = self.models[1]
        hidden = [grey.body, grey.fusion.body] if curriculum.always_has_context else [grey.body]
        optimiser = GraphableOptimiser(nn.ModuleList(self.models.values()), hidden)
        super().__init__(sources, optimiser, curriculum.task_probabilities, peak_rate, batch_size)

    def list_steps(self) -> list[Step]:
        return super().list_steps() + [Step(self.commonest_task, (0, second)) for second in SECOND_ORIENTATIONS]

    def choose_step(self, progress: float) -> Step:
        step = super().choose_step(progress)
        second_orientation = int(self.rng.choice(SECOND_ORIENTATIONS))
        if progress > CONSISTENCY_FROM and step.task == self.commonest_task:
            return Step(step.task, (0, second_orientation))
        return step

    def compute_loss(self, step: Step) -> Tensor:
        batch = TASKS[step.task](self.make_sampler(self.curriculum.batch_size), self.sources)
        model = self.models[batch.noisy.shape[1]]
        restored = [model.restore(batch.noisy, batch.noise, batch.neighbours, each) for each in step.orientations]
        return denoising_loss(torch.stack(restored), batch, self.curriculum.loss_exponent)

    def collect_weights(self) -> dict[str, Tensor]:
        grey = self.models[1]
        weights = grey.body.state_dict(prefix="body.") | grey.fusion.state_dict(prefix="fusion.")
        for components, model in self.models.items():
            weights |= model.ends.state_dict(prefix=f"{components}.ends.")
        return weights


def denoising_loss(restored: Tensor, batch: Batch, exponent: float) -> Tensor:
    r"""Compute the loss of results (orientation, patch, component, y, x).

    With the results :math:`h_o`, their mean :math:`\bar h` and the clean patch :math:`x`, the error is

    .. math:: e_o = (\bar h - x + w (h_o - \bar h)) / \sigma(\bar h)

    and a patch's loss is :math:`(\mathrm{mean}(e^2) + \mathrm{floor})^{exponent}`, with Huber's function for the
    square. Taking :math:`\sigma` at the result, and not at :math:`x`, leaves the conditional mean as the best answer,
    which preserves brightness.
    """
    mean = restored.mean(0)
    error = (mean - batch.clean + CONSISTENCY_WEIGHT * (restored - mean)) / batch.noise.std(mean.detach())
    half_squares = functional.huber_loss(error, torch.zeros_like(error), reduction="none", delta=HUBER_DELTA)
    patch_mse = 2 * half_squares.mean((0, 2, 3, 4))
    return (patch_mse + MSE_FLOOR).pow(exponent).mean()


def _load_models(path: Path, device: torch.device) -> dict[int, Model]:
    saved = load_file(path)
    models = {components: Model("unet", components).to(device) for components in COMPONENT_COUNTS}
    for components, model in models.items():
        model.body = models[1].body
        model.fusion = models[1].fusion
        model.low_precision = device.type == "cuda"
        weights = {name.removeprefix(f"{components}."): weight for name, weight in saved.items()}
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return models
