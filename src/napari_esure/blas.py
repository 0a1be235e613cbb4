"""Limit BLAS, the library behind NumPy's matrix products, to one thread.

The products of the noise analysis are too small to gain from more threads. After each product, BLAS's idle threads
would spin on the cores that torch and the other files of a batch need.
"""

import functools

from threadpoolctl import ThreadpoolController

from napari_esure.shared_context import SharedContext


@functools.cache
def _find_libraries() -> ThreadpoolController:
    # Lifting a limit resets all of a controller's libraries, so torch's OpenMP must not be among them.
    return ThreadpoolController().select(user_api="blas")


# Code in a block of ``with one_blas_thread():`` runs under the limit.
one_blas_thread = SharedContext(lambda: _find_libraries().limit(limits=1))
