"""The optimism of SURE on the pixels that a network was trained on."""

from typing import NamedTuple


class Optimism(NamedTuple):
    """How much too low SURE reads on the training pixels, as a mean square in standard units."""

    value: float
    standard_error: float


NO_OPTIMISM = Optimism(0.0, 0.0)  # on data that training did not see
