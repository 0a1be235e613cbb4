"""The optimism of a trained model's error estimate.

The error of a result is estimated without a clean image, by Stein's unbiased risk estimate (SURE). On the pixels that
a network was trained on, SURE reads too low, as any training error does. That bias is its optimism. It is measured in
`training/validation.py`, saved with the model, and added back when the error is reported.
"""

from typing import NamedTuple


class Optimism(NamedTuple):
    """How much too low SURE reads on the training pixels.

    Attributes
    ----------
    value : float
        The amount to add to the estimated mean squared error, in units of the noise's variance.
    standard_error : float
        The uncertainty of that value, in the same units.
    """

    value: float
    standard_error: float


NO_OPTIMISM = Optimism(value=0.0, standard_error=0.0)  # for data that training did not see
