"""What a paper needs to say about a run: a paragraph, the settings as they were resolved, and the works to cite."""

from dataclasses import fields

from napari_esure import __version__
from napari_esure.networks.model_header import STARTS
from napari_esure.results.outcome import Outcome
from napari_esure.results.restoration import Restoration
from napari_esure.settings import METHODS, NETWORKS
from napari_esure.training.method import choose_divergence

# Each is a citation in the text, and its entry.
PAPERS = {
    "esure": (
        "Zhussip et al., 2019",
        "Zhussip M, Soltanayev S, Chun SY (2019). Extending Stein's unbiased risk estimator to train deep denoisers "
        "with correlated pairs of noisy images. Advances in Neural Information Processing Systems 32.",
    ),
    "sure": (
        "Soltanayev and Chun, 2018",
        "Soltanayev S, Chun SY (2018). Training deep learning based denoisers without ground truth data. "
        "Advances in Neural Information Processing Systems 31.",
    ),
    "n2n": (
        "Lehtinen et al., 2018",
        "Lehtinen J, Munkberg J, Hasselgren J, Laine S, Karras T, Aittala M, Aila T (2018). Noise2Noise: learning "
        "image restoration without clean data. Proceedings of the 35th International Conference on Machine Learning.",
    ),
    "unet": (
        "Ronneberger et al., 2015",
        "Ronneberger O, Fischer P, Brox T (2015). U-Net: convolutional networks for biomedical image segmentation. "
        "Medical Image Computing and Computer-Assisted Intervention, 234-241.",
    ),
    "dncnn": (
        "Zhang et al., 2017",
        "Zhang K, Zuo W, Chen Y, Meng D, Zhang L (2017). Beyond a Gaussian denoiser: residual learning of deep CNN "
        "for image denoising. IEEE Transactions on Image Processing 26(7), 3142-3155.",
    ),
    "stein": (
        "Stein, 1981",
        "Stein CM (1981). Estimation of the mean of a multivariate normal distribution. "
        "The Annals of Statistics 9(6), 1135-1151.",
    ),
}


def methods_paragraph(outcome: Outcome) -> str:
    restoration, about, network = (
        outcome.restoration,
        outcome.restoration.description,
        outcome.restoration.model.network,
    )
    analyses, start = restoration.analyses, f", starting from {STARTS[about.start]}" if about.start else ""
    noises = "; ".join(", ".join(filter(None, (s.channel.name, str(s.noise[0]), *s.findings))) for s in analyses)
    sentences = [
        f"Images were {analyses[0].channel.encoding.verb} with napari-esure {__version__}.",
        f"The noise was modelled as follows: {noises}.",
        f"A {NETWORKS[network]} ({PAPERS[network][0]}) was trained on noisy images alone by {METHODS[about.method]} "
        f"({PAPERS[about.method][0]}) for {about.steps} steps{start}.",
    ]
    if axes := _context_axes(restoration):
        sentences.append(f"Each plane was restored with the help of its neighbours along {axes}.")
    if restoration.is_registered:
        sentences.append("Rigid motion was removed.")
    if restoration.passes > 1:
        sentences.append(f"The results of {restoration.passes} flips and transposes were averaged.")
    if restoration.strength < 1:
        sentences.append(f"The final image is {restoration.strength:.0%} that result, and the rest is the original.")
    if errors := [f"{each.error.value:.2g} ({each.name})" for each in outcome.verdicts if each.error]:
        sentences.append(
            f"The remaining root-mean-square error, estimated without a reference ({PAPERS['stein'][0]}), "
            f"was about {', '.join(errors)}, in the images' units."
        )
    return " ".join(sentences)


def references(restoration: Restoration) -> list[str]:
    has_error = any(analysis.has_error for analysis in restoration.analyses)
    cited = [restoration.description.method, restoration.model.network, *["stein"] * has_error]
    return sorted(PAPERS[name][1] for name in cited)


def settings_used(restoration: Restoration) -> dict[str, object]:
    """By label. What was left to the program has the value that it chose."""
    about, analyses = restoration.description, restoration.analyses
    given = {field.name: getattr(about.settings, field.name) for field in fields(about.settings)}
    labels = {field.name: field.metadata["label"] for field in fields(about.settings)}
    chosen = {"method": METHODS[about.method], "network": NETWORKS[restoration.model.network], "device": about.device}
    chosen |= {"noise": ", ".join(dict.fromkeys(analysis.noise[0].model for analysis in analyses))}
    chosen |= {"steps": str(about.steps), "time": f"{about.seconds:.0f}", "seed": str(about.settings.seed)}
    chosen |= {"divergence": choose_divergence(about.method, about.settings).value}
    if analyses[0].noise[0].traits.describes_intensity:
        chosen["speckle_scale"] = analyses[0].channel.encoding.name
    others = {name: value for name, value in given.items() if value != getattr(type(about.settings), name)}
    used: dict[str, object] = {labels[name]: value for name, value in (others | chosen).items()}
    used["Neighbouring planes"] = _context_axes(restoration) or "not used"
    return used | {"Passes": restoration.passes, "Strength": restoration.strength}


def _context_axes(restoration: Restoration) -> str:
    return " or ".join(sorted({analysis.context_axis for analysis in restoration.analyses if analysis.context_axis}))
