"""Say what a paper needs to say about a denoised result, for the report.

That is a paragraph for its methods section, the works to cite, and the settings, with the value that the program
chose for each that was left to it.
"""

from dataclasses import fields
from typing import NamedTuple

from napari_esure import __version__
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.networks.model_header import STARTS
from napari_esure.noise.model import format_number
from napari_esure.quality.recovery.curve import RELIABLE_FRACTION
from napari_esure.results.outcome import Outcome
from napari_esure.results.restoration import Restoration
from napari_esure.settings import METHOD_NAMES, NETWORK_NAMES
from napari_esure.training.method import choose_divergence


class Paper(NamedTuple):
    """A paper, as it is cited in the text and as it is listed among the references."""

    citation: str
    reference: str


# The keys are the names of the training methods and of the networks, and "stein" for the estimate of the error.
# SURE is Stein's unbiased risk estimate, eSURE is its extension to correlated pairs, and "n2n" is Noise2Noise.
PAPERS = {
    "esure": Paper(
        "Zhussip et al., 2019",
        "Zhussip M, Soltanayev S, Chun SY (2019). Extending Stein's unbiased risk estimator to train deep denoisers "
        "with correlated pairs of noisy images. Advances in Neural Information Processing Systems 32.",
    ),
    "sure": Paper(
        "Soltanayev and Chun, 2018",
        "Soltanayev S, Chun SY (2018). Training deep learning based denoisers without ground truth data. "
        "Advances in Neural Information Processing Systems 31.",
    ),
    "n2n": Paper(
        "Lehtinen et al., 2018",
        "Lehtinen J, Munkberg J, Hasselgren J, Laine S, Karras T, Aittala M, Aila T (2018). Noise2Noise: learning "
        "image restoration without clean data. Proceedings of the 35th International Conference on Machine Learning.",
    ),
    "unet": Paper(
        "Ronneberger et al., 2015",
        "Ronneberger O, Fischer P, Brox T (2015). U-Net: convolutional networks for biomedical image segmentation. "
        "Medical Image Computing and Computer-Assisted Intervention, 234-241.",
    ),
    "dncnn": Paper(
        "Zhang et al., 2017",
        "Zhang K, Zuo W, Chen Y, Meng D, Zhang L (2017). Beyond a Gaussian denoiser: residual learning of deep CNN "
        "for image denoising. IEEE Transactions on Image Processing 26(7), 3142-3155.",
    ),
    "stein": Paper(
        "Stein, 1981",
        "Stein CM (1981). Estimation of the mean of a multivariate normal distribution. "
        "The Annals of Statistics 9(6), 1135-1151.",
    ),
}


def compose_methods_paragraph(outcome: Outcome) -> str:
    """Return a paragraph that says how a result was made, how large its error is, and what it dims."""
    restoration = outcome.restoration
    noise = "; ".join(_describe_noise(analysis) for analysis in restoration.analyses)
    sentences = [
        f"Images were {restoration.analyses[0].channel.encoding.verb} with napari-esure {__version__}.",
        f"The noise was modelled as follows: {noise}.",
        _describe_training(restoration),
    ]
    context_axes = _describe_context_axes(restoration)
    if context_axes:
        sentences.append(f"Each plane was restored with the help of its neighbours along {context_axes}.")
    if restoration.is_registered:
        sentences.append("Rigid motion was removed.")
    if restoration.passes > 1:
        sentences.append(f"The results of {restoration.passes} flips and transposes were averaged.")
    if restoration.strength < 1:
        sentences.append(f"The final image is {restoration.strength:.0%} that result, and the rest is the original.")
    errors = [f"{verdict.error.value:.2g} ({verdict.name})" for verdict in outcome.verdicts if verdict.error]
    if errors:
        sentences.append(
            f"The remaining root-mean-square error, estimated without a reference ({PAPERS['stein'].citation}), "
            f"was about {', '.join(errors)}, in the images' units."
        )
    limits = [
        f"{kind} {curve.width:.1f} pixels wide with a peak of over {format_number(curve.limit)} ({verdict.name})"
        for verdict in outcome.verdicts
        for kind, curve in verdict.recovery.items()
        if curve.limit is not None
    ]
    if limits:
        sentences.append(
            f"When simulated signals were added to the data, at least {RELIABLE_FRACTION:.0%} of the intensity was "
            f"kept on average for {', and for '.join(limits)}; fainter ones were dimmed."
        )
    return " ".join(sentences)


def list_references(restoration: Restoration) -> list[str]:
    """Return the works that the paragraph cites, in alphabetical order."""
    cited = [restoration.description.method, restoration.model.network]
    if any(analysis.can_estimate_error for analysis in restoration.analyses):
        cited.append("stein")
    return sorted(PAPERS[name].reference for name in cited)


def list_settings(restoration: Restoration) -> dict[str, object]:
    """Return the settings by their labels: those that the user changed, and those that the program chose."""
    description = restoration.description
    settings = description.settings
    values: dict[str, object] = {}
    labels = {}
    for field in fields(settings):
        labels[field.name] = field.metadata["label"]
        value = getattr(settings, field.name)
        default = getattr(type(settings), field.name)
        if value != default:
            values[field.name] = value

    values |= {
        "method": METHOD_NAMES[description.method],
        "network": NETWORK_NAMES[restoration.model.network],
        "device": description.device,
        "noise": ", ".join(dict.fromkeys(analysis.noise[0].model for analysis in restoration.analyses)),
        "steps": str(description.steps),
        "time": f"{description.seconds:.0f}",
        "seed": str(settings.seed),
        "divergence": choose_divergence(description.method, settings).value,
    }
    first_analysis = restoration.analyses[0]
    if first_analysis.noise[0].traits.describes_intensity:  # the noise is speckle
        values["speckle_scale"] = first_analysis.channel.encoding.name

    by_label = {labels[name]: value for name, value in values.items()}
    by_label["Neighbouring planes"] = _describe_context_axes(restoration) or "not used"
    by_label["Passes"] = restoration.passes
    by_label["Strength"] = restoration.strength
    return by_label


def _describe_noise(analysis: ChannelAnalysis) -> str:
    """Name a channel, its noise model, and any faults of the detector that were found in it."""
    phrases = [analysis.name, analysis.describe_noise(), *analysis.findings]
    return ", ".join(phrase for phrase in phrases if phrase)


def _describe_training(restoration: Restoration) -> str:
    description = restoration.description
    network = f"{NETWORK_NAMES[restoration.model.network]} ({PAPERS[restoration.model.network].citation})"
    method = f"{METHOD_NAMES[description.method]} ({PAPERS[description.method].citation})"
    start = f", starting from {STARTS[description.start]}" if description.start else ""
    return f"A {network} was trained on noisy images alone by {method} for {description.steps} steps{start}."


def _describe_context_axes(restoration: Restoration) -> str:
    """Name the axes along which the network saw neighbouring planes, or return "" if there were none."""
    return " or ".join(sorted({analysis.context_axis for analysis in restoration.analyses if analysis.context_axis}))
