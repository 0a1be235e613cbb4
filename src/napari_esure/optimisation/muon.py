"""The Muon optimiser (Jordan and others, 2024), for the filters of convolutions.

Muon makes each update's singular values equal, and needs far fewer steps than Adam. torch's own takes matrices only,
and works in bfloat16, which most processors emulate slowly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# Muon's published iteration: five steps of a s + b s³ + c s⁵ on each singular value s.
NEWTON_SCHULZ_STEPS = 5
LINEAR = 3.4445
CUBIC = -4.775
QUINTIC = 2.0315


class Muon:
    """Updates filters by their gradients, which every one of them must have at each step.

    Parameters
    ----------
    momentum
        The fraction of the running mean of the gradients that a step keeps.
    weight_decay
        The fraction of each weight that a step takes off, per unit of learning rate.
    """

    def __init__(self, filters: Sequence[Tensor], momentum: float, weight_decay: float = 0.0) -> None:
        self._momentum = momentum
        self._weight_decay = weight_decay
        # Filters of one shape are updated together, since small products are slow one by one.
        shapes = dict.fromkeys(weight.shape for weight in filters)
        self._groups = [[weight for weight in filters if weight.shape == shape] for shape in shapes]
        self._means = [torch.zeros_like(_matrices(group)) for group in self._groups]

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> None:
        """Subtract ``learning_rate * (orthogonalised Nesterov momentum + weight_decay * weight)`` from each filter."""
        for group, mean in zip(self._groups, self._means, strict=True):
            gradients = _matrices([weight.grad for weight in group if weight.grad is not None])
            mean.lerp_(gradients, 1 - self._momentum)
            nesterov = gradients.lerp_(mean, self._momentum)
            directions = _orthogonalised(nesterov)
            if self._weight_decay:
                directions = directions + self._weight_decay * _matrices(group)
            updates = directions * learning_rate
            kernel_shape = group[0].shape[2:]
            as_filters = updates.unflatten(2, (*kernel_shape, -1)).permute(0, 1, 4, 2, 3)
            torch._foreach_sub_(group, as_filters.unbind())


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
