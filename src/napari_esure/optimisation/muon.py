"""The Muon optimiser (Jordan and others, 2024), for the filters of convolutions.

Muon takes the momentum of a layer's gradient as a matrix, and makes its singular values about equal before the update.
It needs far fewer steps than Adam. torch's own version takes matrices only, and works in bfloat16, which most
processors emulate slowly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# Muon's published Newton-Schulz iteration. Each step takes every singular value s towards 1, by replacing it with
# LINEAR s + CUBIC s³ + QUINTIC s⁵.
NEWTON_SCHULZ_STEPS = 5
LINEAR = 3.4445
CUBIC = -4.775
QUINTIC = 2.0315
NORM_EPSILON = 1e-30  # keeps a gradient of zeros from being divided by zero


class Muon:
    """An optimiser for convolution filters, every one of which must have a gradient at each step.

    Parameters
    ----------
    filters : sequence of tensors of (output, input, y, x)
        The weights, which are updated in place.
    momentum : float
        The fraction of the running mean of the gradients that a step keeps.
    weight_decay : float
        The fraction of each weight that a step takes off, per unit of learning rate.
    """

    def __init__(self, filters: Sequence[Tensor], momentum: float, weight_decay: float = 0.0) -> None:
        self._momentum = momentum
        self._weight_decay = weight_decay
        # Filters of one shape are updated together, since small products are slow one by one.
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in filters:
            by_shape.setdefault(weight.shape, []).append(weight)
        self._groups = list(by_shape.values())
        self._means = [torch.zeros_like(_to_matrices(group)) for group in self._groups]

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> None:
        """Subtract ``learning_rate * (orthogonalised Nesterov momentum + weight_decay * weight)`` from each filter."""
        for group, mean in zip(self._groups, self._means, strict=True):
            gradients = _to_matrices([weight.grad for weight in group if weight.grad is not None])
            mean.lerp_(gradients, 1 - self._momentum)
            nesterov = gradients.lerp_(mean, self._momentum)
            directions = _orthogonalise(nesterov)
            if self._weight_decay:
                directions = directions + self._weight_decay * _to_matrices(group)
            updates = directions * learning_rate
            kernel_shape = group[0].shape[2:]
            as_filters = updates.unflatten(2, (*kernel_shape, -1)).permute(0, 1, 4, 2, 3)
            torch._foreach_sub_(group, as_filters.unbind())


def _to_matrices(filters: Sequence[Tensor]) -> Tensor:
    """Stack filters as (filter, output, y × x × input), which is the order in which they lie in memory."""
    return torch.stack([weight.permute(0, 2, 3, 1).flatten(1) for weight in filters])


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Return roughly the nearest matrices with orthonormal rows or columns, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    # A step multiplies a matrix M by a polynomial of its Gram matrix M Mᵀ. M has no more rows than columns, so the
    # Gram matrix is no larger. It is quicker to iterate on that alone, and to apply all the factors to M at the end.
    gram = matrices @ matrices.mT
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + NORM_EPSILON

    def compute_factor(gram: Tensor) -> Tensor:
        """Return LINEAR I + CUBIC G + QUINTIC G² for Gram matrices G."""
        factor = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(LINEAR)
        return factor

    gram.div_(squared_norm)  # so that no singular value exceeds 1
    factor = compute_factor(gram)
    product = factor
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = compute_factor(gram)
        product = factor @ product
    return product.div_(squared_norm.sqrt()) @ matrices
