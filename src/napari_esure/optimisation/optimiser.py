"""The optimiser of training: Muon for the hidden convolutions, and Adam for the other weights.

Muon (`muon.py`) is momentum with orthogonalised updates. Adam is implemented here, because importing torch.optim takes
as long as importing torch itself.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from napari_esure.optimisation.muon import Muon

MOMENTUM = 0.9  # Adam's β₁ at its usual value, which Muon shares
SQUARE_DECAY = 0.99  # Adam's β₂; it is under the usual 0.999 because runs are short
ADAM_RATE_RATIO = 0.1  # Adam's learning rate as a fraction of Muon's; empirical
ADAM_EPSILON = 1e-8  # Adam's ε at its usual value, which keeps the update of a zero gradient finite
MAX_GRADIENT_NORM = 1.0  # over all weights; a longer gradient is scaled down, so that one odd batch has no great effect


class Optimiser:
    """An optimiser whose whole state is on the device, so that its step can be recorded as a CUDA graph.

    A weight must get a gradient either at every step or at none, since one count of steps serves all weights.

    Parameters
    ----------
    body : nn.Module
        The hidden layers. Muon updates their convolution filters, and Adam their other weights.
    other_modules : iterable of nn.Module
        Layers whose weights are all updated by Adam.

    Attributes
    ----------
    learning_rate : scalar tensor
        Muon's learning rate. It is 0 until the caller fills it.
    """

    def __init__(self, body: nn.Module, other_modules: Iterable[nn.Module]) -> None:
        self.filters = [weight for weight in body.parameters() if weight.ndim == 4]
        self.others = [weight for weight in body.parameters() if weight.ndim != 4]
        self.others += [weight for module in other_modules for weight in module.parameters()]
        self.learning_rate = self.filters[0].new_zeros(())
        self._step_count = self.filters[0].new_zeros(())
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
        """Subtract ``rate * m / (sqrt(v) + ε)``, with m and v the running means of the gradient and of its square."""
        weights: list[Tensor] = []
        gradients = []
        means = []
        squares = []
        for weight, mean, square in zip(self.others, self._means, self._squares, strict=True):
            if weight.grad is not None:  # the layers for neighbouring planes have none if there are no such planes
                weights.append(weight)
                gradients.append(weight.grad)
                means.append(mean)
                squares.append(square)

        self._step_count += 1
        torch._foreach_lerp_(means, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - SQUARE_DECAY)
        denominators = torch._foreach_sqrt(torch._foreach_div(squares, self._compute_bias(SQUARE_DECAY)))
        torch._foreach_add_(denominators, ADAM_EPSILON)
        updates = torch._foreach_div(means, denominators)
        torch._foreach_mul_(updates, ADAM_RATE_RATIO * self.learning_rate / self._compute_bias(MOMENTUM))
        torch._foreach_sub_(weights, updates)

    def _compute_bias(self, decay: float) -> Tensor:
        """Return 1 - decay ** steps, the factor by which a running mean that began at 0 is too small."""
        return -(self._step_count * math.log(decay)).expm1()
