"""Muon (Jordan and others, 2024) for the hidden convolutions, and Adam for the other weights.

Muon makes each update's singular values equal, and needs far fewer steps than Adam. torch's own
takes matrices only, and works in bfloat16, which most processors emulate slowly. Adam is
written out because torch.optim takes as long to load as torch itself.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

MOMENTUM = 0.9  # Adam's β₁, which Muon shares
SQUARE_DECAY = 0.99  # Adam's β₂; it is under the usual 0.999 because runs are short
ADAM_RATE_RATIO = 0.1  # Adam's learning rate over Muon's
MAX_GRADIENT_NORM = 1.0
# Muon's published iteration: five steps of a s + b s³ + c s⁵ on each singular value s.
NEWTON_SCHULZ_STEPS = 5
LINEAR = 3.4445
CUBIC = -4.775
QUINTIC = 2.0315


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
        # Filters of one shape are updated together, since small products are slow one by one.
        shapes = dict.fromkeys(weight.shape for weight in self.filters)
        self._groups: list[list[Tensor]] = [[each for each in self.filters if each.shape == shape] for shape in shapes]
        self._momenta = [torch.zeros_like(_matrices(group)) for group in self._groups]
        self._means = [torch.zeros_like(weight) for weight in self.others]
        self._squares = [torch.zeros_like(weight) for weight in self.others]

    def step(self, loss: Tensor) -> None:
        """Update the weights by the gradient of a loss."""
        weights = [*self.filters, *self.others]
        for weight in weights:
            weight.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM)
        self._step_muon()
        self._step_adam()

    @torch.no_grad()
    def _step_muon(self) -> None:
        for group, momentum in zip(self._groups, self._momenta, strict=True):
            gradients = _matrices([weight.grad for weight in group if weight.grad is not None])
            momentum.lerp_(gradients, 1 - MOMENTUM)
            updates = _orthogonalised(gradients.lerp_(momentum, MOMENTUM)) * self.learning_rate
            as_filters = updates.unflatten(2, (*group[0].shape[2:], -1)).permute(0, 1, 4, 2, 3)
            torch._foreach_sub_(group, as_filters.unbind())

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
