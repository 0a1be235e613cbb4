"""Rewording the package's messages for napari, so that they name controls and not command-line options.

The library writes an option in a message as the command line spells it, such as `--pair`. This module knows which
control of which widget stands for each option, and puts that control's label in its place.

A setting is a field of a class in `settings.py`, which holds its label. Each setting is also an option. Other options,
such as `--pair`, are not settings, so their labels are spelt out here.
"""

from collections.abc import Iterable
from dataclasses import fields

from napari_esure.settings import CheckedSettings, ReconstructionSettings, Settings
from napari_esure.wording import name_for_script_only, reword

# The widgets build their forms of settings from these, with a control for each name, in this order.
# `LABELS` is made from them too, so that a message names only controls that exist.
DENOISE_SETTINGS = (
    "noise",
    "speckle_scale",
    "keep_outliers",
    "ignore",
    "remove",
    "context",
    "register",
    "joint",
    "repeats",
    "merge",
    "blind",
    "time",
    "steps",
    "seed",
    "device",
    "network",
    "from_scratch",
)
APPLY_SETTINGS = ("context", "register", "joint", "keep_outliers", "ignore", "remove", "device")
MEASURE_SETTINGS = ("noise", "speckle_scale", "keep_outliers", "ignore", "remove")


def _get_labels(settings_class: type[CheckedSettings], names: Iterable[str] | None = None) -> dict[str, str]:
    """Return the labels of some settings of a class, or by default of all."""
    labels = {setting.name: setting.metadata["label"] for setting in fields(settings_class)}
    return labels if names is None else {name: labels[name] for name in names}


# For each widget, the label of each option's control. If a widget has no control for an option, its messages name
# the first widget here that has one.
LABELS = {
    "Denoise": {
        **_get_labels(Settings, DENOISE_SETTINGS),
        "axes": "Axes",
        "pair": "Second exposure",
        "method": "Method",
        "noise_from": "Noise alone",
        "dark": "Dark frames",
        "noise_map": "Noise map",
        "start_from": "Start from a model…",
        "strength": "Strength",
    },
    "Noise": {
        "sigma": "σ fitted",
        "gain": "Gain",
        "intercept": "Intercept",
        "looks": "Looks",
        "noise_region": "Region",
    },
    "Apply": {
        **_get_labels(Settings, APPLY_SETTINGS),
        "axes": "Axes",
        "recursive": "With subfolders",
        "strength": "Strength",
    },
    "Measure": {
        **_get_labels(Settings, MEASURE_SETTINGS),
        "register": "Follow the motion",
        "axes": "Axes",
        "noise_from": "Noise alone",
        "dark": "Dark frames",
        "noise_map": "Noise map",
    },
    "Reconstruct": {
        **_get_labels(ReconstructionSettings),
        "axes": "Axes",
        "bead": "Deconvolve by a bead",
        "psf": "Deconvolve by a PSF",
        "mask": "Fill in k-space",
    },
}


def reword_for_napari(message: str, widget: str | None = None) -> str:
    """Return a message with its options named as controls.

    `widget` is the name of the widget that shows the message, if any. A control elsewhere is named with its widget.

    Examples
    --------
    >>> print(reword_for_napari("Give --pair, or --remove ripple.", "Apply"))
    Give "Second exposure" in the Denoise widget, or "Remove even in doubt" = ripple.
    """

    def name_control(option: str, value: str | None) -> str:
        owners = [name for name, labels in LABELS.items() if option in labels]
        if not owners:
            return name_for_script_only(option, value)
        owner = widget if widget is not None and widget in owners else owners[0]
        words = f'"{LABELS[owner][option]}"'
        if value is not None:
            words += f" = {value}"
        if owner != widget:
            words += f" in the {owner} widget"
        return words

    return reword(message, name_control)
