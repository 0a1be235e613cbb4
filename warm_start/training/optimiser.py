"""Muon for the hidden convolutions, and Adam for the other weights.

Unlike the package's optimiser, this one decays the weights, survives a batch that overflows, and uses torch's Adam.
Its learning rate and step counts are on the device too, so that a CUDA graph can hold a step.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from napari_esure.optimisation.muon import Muon

MUON_MOMENTUM = 0.95
WEIGHT_DECAY = 0.02  # of Muon's weights, per unit of learning rate
ADAM_BETAS = (0.9, 0.99)
ADAM_RATE_RATIO = 0.1  # Adam's learning rate over Muon's
MAX_GRADIENT_NORM = 1.0


class GraphableOptimiser:
    """Optimises all of `network`. Every step's loss must depend on all the convolutions in `hidden`."""

    def __init__(self, network: nn.Module, hidden: Iterable[nn.Module]) -> None:
        self.weights = list(network.parameters())
        device = self.weights[0].device
        self.learning_rate = torch.zeros((), device=device)

        filters = [weight for module in hidden for weight in module.parameters() if weight.ndim == 4]
        self.muon = Muon(filters, MUON_MOMENTUM, WEIGHT_DECAY)

        filter_ids = {id(weight) for weight in filters}
        others = [weight for weight in self.weights if id(weight) not in filter_ids]
        is_cuda = device.type == "cuda"
        self.adam_rate = torch.zeros((), device=device)
        self.adam = torch.optim.Adam(others, self.adam_rate, ADAM_BETAS, fused=is_cuda, capturable=is_cuda)

    def step(self, loss: Tensor) -> None:
        for weight in self.weights:
            weight.grad = None
        loss.backward()
        # A graph cannot skip a batch that overflowed, so its gradients are set to zero.
        for weight in self.weights:
            if weight.grad is not None:
                weight.grad.nan_to_num_(0, 0, 0)
        nn.utils.clip_grad_norm_(self.weights, MAX_GRADIENT_NORM)
        torch.mul(self.learning_rate, ADAM_RATE_RATIO, out=self.adam_rate)
        self.adam.step()
        self.muon.step(self.learning_rate)
