"""Muon (Jordan and others, 2024) for the hidden convolutions, and Adam for the other weights.

Muon makes each update's singular values equal, and needs far fewer steps than Adam. torch's own
takes matrices only, and works in bfloat16, which most processors emulate slowly. Adam is
written out because torch.optim takes as long to load as torch itself.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

# Empirical choices: Adam's β₁, which Muon shares; its β₂, under the usual 0.999 because runs are short; its learning
# rate as a share of Muon's; and the norm that gradients are clipped to.
MOMENTUM, SQUARE_DECAY, ADAM_SHARE, MOST_GRADIENT = 0.9, 0.99, 0.1, 1.0
# Muon's published iteration: five steps of a s + b s³ + c s⁵ on each singular value s.
NEWTON_SCHULZ_STEPS, LINEAR, CUBIC, QUINTIC = 5, 3.4445, -4.775, 2.0315


class Optimiser:
    def __init__(self, body: nn.Module, ends: Iterable[nn.Module], decay: float = 0.0) -> None:
        self.filters = [weight for weight in body.parameters() if weight.ndim == 4]
        self.others = [weight for weight in body.parameters() if weight.ndim != 4]
        self.others += [weight for module in ends for weight in module.parameters()]
        # Filters of one shape are updated together, since small products are slow one by one.
        shapes = dict.fromkeys(weight.shape for weight in self.filters)
        self.groups = [[weight for weight in self.filters if weight.shape == shape] for shape in shapes]
        self.momenta = [torch.zeros_like(_matrices(group)) for group in self.groups]
        self.moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in self.others]
        self.counts = [0] * len(self.others)
        self.decay = decay

    def step(self, loss: Tensor, learning_rate: float) -> None:
        weights = [*self.filters, *self.others]
        for weight in weights:
            weight.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(weights, MOST_GRADIENT)
        self._muon(learning_rate)
        self._adam(learning_rate * ADAM_SHARE)

    @torch.no_grad()
    def _muon(self, learning_rate: float) -> None:
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradients = _matrices([weight.grad for weight in group if weight.grad is not None])
            momentum.lerp_(gradients, 1 - MOMENTUM)
            for weight, update in zip(group, _orthogonalised(gradients.lerp_(momentum, MOMENTUM)), strict=True):
                shaped = update.unflatten(1, (*weight.shape[2:], -1)).permute(0, 3, 1, 2)
                weight.mul_(1 - learning_rate * self.decay).sub_(shaped, alpha=learning_rate)

    @torch.no_grad()
    def _adam(self, learning_rate: float) -> None:
        for number, (weight, (mean, square)) in enumerate(zip(self.others, self.moments, strict=True)):
            if weight.grad is not None:
                count = self.counts[number] = self.counts[number] + 1
                mean.lerp_(weight.grad, 1 - MOMENTUM)
                square.lerp_(weight.grad.square(), 1 - SQUARE_DECAY)
                size = (square / (1 - SQUARE_DECAY**count)).sqrt() + 1e-8
                weight.addcdiv_(mean, size, value=-learning_rate / (1 - MOMENTUM**count))


def _matrices(filters: Sequence[Tensor]) -> Tensor:
    """(filter, output, input), with the inputs in the order in which they lie in memory."""
    return torch.stack([each.permute(0, 2, 3, 1).flatten(1) for each in filters])


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration towards the nearest matrices with orthonormal rows or columns."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    # Iterating on the small Gram matrix gives the same result for less work.
    gram = matrices @ matrices.mT
    norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30

    def factor_for(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(LINEAR)
        return factor

    product = factor = factor_for(gram.div_(norm))
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = factor_for(gram)
        product = factor @ product
    return product.div_(norm.sqrt()) @ matrices
