"""Muon (Jordan and others, 2024) for the hidden convolutions, and Adam for the other weights.

Muon makes each update's singular values equal, and needs far fewer steps than Adam. torch's own
takes matrices only, and works in bfloat16, which most processors emulate slowly. Adam is
written out because torch.optim takes as long to load as torch itself.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
MEMORY = 0.99
ADAM_SHARE = 0.1


class Optimiser:
    def __init__(self, body: nn.Module, ends: Iterable[nn.Module], decay: float = 0.0) -> None:
        self.filters = [weight for weight in body.parameters() if weight.ndim == 4]
        self.others = [weight for weight in body.parameters() if weight.ndim != 4]
        self.others += [weight for module in ends for weight in module.parameters()]
        self.momenta = [torch.zeros_like(weight) for weight in self.filters]
        self.moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in self.others]
        self.counts = [0] * len(self.others)
        self.decay = decay

    def step(self, loss: Tensor, rate: float) -> None:
        weights = [*self.filters, *self.others]
        for weight in weights:
            weight.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        self._muon(rate)
        self._adam(rate * ADAM_SHARE)

    @torch.no_grad()
    def _muon(self, rate: float) -> None:
        for weight, momentum in zip(self.filters, self.momenta, strict=True):
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            ahead = weight.grad.lerp(momentum, MOMENTUM).permute(0, 2, 3, 1)
            update = _orthogonalised(ahead.flatten(1)).view(ahead.shape).permute(0, 3, 1, 2)
            weight.mul_(1 - rate * self.decay).sub_(update, alpha=rate)

    @torch.no_grad()
    def _adam(self, rate: float) -> None:
        for number, (weight, (mean, square)) in enumerate(zip(self.others, self.moments, strict=True)):
            if weight.grad is not None:
                count = self.counts[number] = self.counts[number] + 1
                mean.lerp_(weight.grad, 1 - MOMENTUM)
                square.lerp_(weight.grad.square(), 1 - MEMORY)
                size = (square / (1 - MEMORY**count)).sqrt() + 1e-8
                weight.addcdiv_(mean, size, value=-rate / (1 - MOMENTUM**count))


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration towards the nearest matrix with orthonormal rows or columns."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T.contiguous()
    # Iterating on the small Gram matrix gives the same result for less work.
    gram = matrix @ matrix.T
    norm = gram.trace() + 1e-30
    gram = gram / norm
    identity = torch.eye(len(gram), device=gram.device)
    product = identity / norm.sqrt()
    for _ in range(5):
        factor = torch.addmm(3.4445 * identity - 4.775 * gram, gram, gram, alpha=2.0315)
        product = factor @ product
        gram = factor @ gram @ factor
    return product @ matrix
