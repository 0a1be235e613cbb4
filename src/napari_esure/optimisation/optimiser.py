"""The optimiser of training: Muon for the hidden convolutions, and Adam for the other weights.

Adam is written out because torch.optim takes as long to load as torch itself.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from napari_esure.optimisation.muon import Muon

MOMENTUM = 0.9  # Adam's β₁, which Muon shares
SQUARE_DECAY = 0.99  # Adam's β₂; it is under the usual 0.999 because runs are short
ADAM_RATE_RATIO = 0.1  # Adam's learning rate over Muon's
MAX_GRADIENT_NORM = 1.0


class Optimiser:
    """Its `learning_rate` and its count of steps are tensors on the device, so that a CUDA graph can hold a step.

    Every step's loss must depend on the same weights.
    """

    def __init__(self, body: nn.Module, ends: Iterable[nn.Module]) -> None:
        self.filters = [weight for weight in body.parameters() if weight.ndim == 4]
        self.others = [weight for weight in body.parameters() if weight.ndim != 4]
        self.others += [weight for module in ends for weight in module.parameters()]
        self.learning_rate = self.filters[0].new_zeros(())
        self._count = self.filters[0].new_zeros(())
        self._muon = Muon(self.filters, MOMENTUM)
        self._means = [torch.zeros_like(weight) for weight in self.others]
        self._squares = [torch.zeros_like(weight) for weight in self.others]

    def step(self, loss: Tensor) -> None:
        """Update the weights by the gradient of a loss."""
        weights = [*self.filters, *self.others]
        for weight in weights:
            weight.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM)
        self._muon.step(self.learning_rate)
        self._step_adam()

    @torch.no_grad()
    def _step_adam(self) -> None:
        states = zip(self.others, self._means, self._squares, strict=True)
        weights, means, squares = zip(*(state for state in states if state[0].grad is not None), strict=True)
        gradients = [weight.grad for weight in weights]
        self._count += 1
        torch._foreach_lerp_(means, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - SQUARE_DECAY)
        sizes = torch._foreach_sqrt(torch._foreach_div(squares, self._unbiasing(SQUARE_DECAY)))
        torch._foreach_add_(sizes, 1e-8)
        updates = torch._foreach_div(means, sizes)
        torch._foreach_mul_(updates, ADAM_RATE_RATIO * self.learning_rate / self._unbiasing(MOMENTUM))
        torch._foreach_sub_(weights, updates)

    def _unbiasing(self, decay: float) -> Tensor:
        """Return 1 - decay ** count, by which a running mean that began at 0 is too small."""
        return -(self._count * math.log(decay)).expm1()
