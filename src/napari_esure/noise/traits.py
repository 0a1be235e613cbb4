"""What the rest of the program may assume about a family of noise, such as Gaussian noise or speckle.

The analysis, training and restoring ask these traits which of their steps apply, and so need not know the families. σ
is the noise's standard deviation.
"""

from dataclasses import dataclass

from napari_esure.data.motion import Kernel, lanczos


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The assumptions that hold for a family of noise.

    The defaults suit noise of zero mean that is added to the signal, such as Gaussian or Poisson noise. A family
    gives only those in which it differs; `noise/speckle.py` differs in most.

    Attributes
    ----------
    sure_holds
        Whether Stein's unbiased risk estimate (SURE) of the squared error holds. If so, training minimises it, the
        error of a result is estimated, and deconvolution is possible. If not, `training/method.py` must choose another
        loss for the family.
    differences_are_noise
        Whether the difference between two views of one scene shows the noise, whatever the scene is. If so, adjacent
        planes are given to the network, and the noise is measured with the help of them or of a second exposure.
    takes_detector_corrections
        Whether a camera's faults are looked for and removed, and whether dark frames and a noise map may be given.
    conserves_flux
        Whether the local mean of the network's output is set back to that of the data.
    keeps_brightness
        Whether a result has the mean of the data. It does not where a bias of the noise is removed.
    interpolation
        The kernel with which planes are shifted by a fraction of a pixel.
    describes_intensity
        Whether the model describes an intensity that is computed from the stored values, which may be amplitudes,
        decibels or complex numbers. The result then has no phase, and σ is not in the image's units.
    suits_colour
        Whether red, green and blue may be restored together. The family is then also tried on JPEG images.
    has_typical_sigma
        Whether σ at the mean brightness gives the size of the noise throughout an image. Multiplicative noise has
        no such size, since its σ is in proportion to each pixel's own brightness.
    suits_trained_estimator
        Whether the trained noise estimator, and the tests that tell a specimen's grain from noise, apply to the
        values as they are. If not, the family's `Fitter.measure_directly` should measure the noise.
    """

    sure_holds: bool = True
    differences_are_noise: bool = True
    takes_detector_corrections: bool = True
    conserves_flux: bool = True
    keeps_brightness: bool = True
    interpolation: Kernel = lanczos
    describes_intensity: bool = False
    suits_colour: bool = True
    has_typical_sigma: bool = True
    suits_trained_estimator: bool = True
