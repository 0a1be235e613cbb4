"""The settings. One definition feeds the options, the widgets and the model files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, Literal, get_args, get_origin, get_type_hints

from napari_esure.errors import InputError

# Each family of noise is a module in noise/. Where several explain the data, the last is taken.
Family = Literal["gaussian", "photon", "speckle", "rician"]
# What the analysis looks for, besides the noise model.
FINDINGS = ("outliers", "offsets", "periodic-gain", "ripple", "noise-map", "jpeg", "motion", "labels")
# The faults of a detector that a specimen can look like. In doubt they are kept, unless the user says to remove them.
REMOVABLE = ("outliers", "offsets", "ripple")
Network = Literal["unet", "dncnn"]
NETWORKS = {"unet": "U-Net", "dncnn": "DnCNN"}
METHODS = {"esure": "eSURE", "sure": "SURE", "n2n": "Noise2Noise"}
# Refractive indices of the usual immersion media, and the bounds of any microscope's figures.
IMMERSIONS = {"air": 1.0, "water": 1.333, "silicone": 1.406, "glycerol": 1.46, "oil": 1.515}
NAS, INDICES, WAVELENGTHS, PINHOLES = (0.01, 1.8), (1.0, 1.9), (200, 2500), (0.01, 20)
OPTICS = ("na", "wavelength", "immersion", "microscope", "excitation", "pinhole")
TINY, HUGE = 1e-70, 1e70  # the square of any figure, and of that, stays within float64


def _setting(default: Any, label: str, help: str, least: float | None = None, most: float = HUGE) -> Any:
    """`least` and `most` bound a number; a `least` of TINY means that it must be positive."""
    return field(default=default, metadata={"label": label, "help": help, "least": least, "most": most})


def _split_names(text: str | None) -> set[str]:
    return set(str(text or "").replace(",", " ").split())


def _join_names(names: Iterable[str]) -> str | None:
    return ",".join(sorted(names)) or None


def members_of(hint: Any) -> tuple[Any, ...]:
    """Of a setting that is a tuple. They end in an ellipsis if it may have any length."""
    return next((get_args(kind) for kind in get_args(hint) if get_origin(kind) is tuple), ())


def words_of(hint: Any) -> tuple[str, ...]:
    """Return the words that a setting takes in place of a number."""
    return next((get_args(kind) for kind in get_args(hint) if get_origin(kind) is Literal), ())


FIGURES = ("sigma", "gain", "intercept", "skew", "read_noise", "correlation", "stripes", "looks", "by_channel")


@dataclass(frozen=True, kw_only=True)
class Checked:
    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if get_origin(hints[name]) is Literal and value not in get_args(hints[name]):
                raise InputError(f"{name} is {value!r}; choose one of {', '.join(get_args(hints[name]))}.")
            least, most = setting.metadata["least"], setting.metadata["most"]
            words = words_of(hints[name])
            if least is None or value is None or (isinstance(value, str) and value in words):
                continue
            # Plain Python numbers, whatever was passed, so that model files can hold them.
            kind = int if int in (hints[name], *get_args(hints[name])) else float
            numbers, members = [*value] if isinstance(value, Iterable) else [value], members_of(hints[name])
            count = max(len(numbers), 1) if ... in members else len(members) or 1
            if len(numbers) != count or not all(isinstance(number, Real) for number in numbers):
                allowed = ["two numbers" if count == 2 else "a number", *map(repr, words)]
                raise InputError(f"{name} is {value!r}; it must be {' or '.join(allowed)}.")
            if not all(least <= number <= most for number in numbers):
                lower = "positive" if least == TINY else f"at least {least:g}"
                is_open = most == HUGE and max(numbers) < HUGE
                raise InputError(
                    f"{name} is {value}; it must be {lower if is_open else f'between {least:g} and {most:g}'}."
                )
            plain = tuple(map(kind, numbers))
            object.__setattr__(self, name, plain if members else plain[0])


@dataclass(frozen=True, kw_only=True)
class NoiseSettings(Checked):
    """What the user knows about the noise, in the data's units. The rest is measured.

    Each field is an option of the script, whose ``--help`` explains it, and a keyword argument of the library.

    Examples
    --------
    >>> NoiseSettings(gain=2).kind
    'photon'
    """

    noise: Literal["auto", Family] = _setting(
        "auto",
        "Noise type",
        "Photon noise and speckle grow with brightness, and Gaussian does not. Rician is for magnitude MRI.",
    )
    sigma: float | Literal["mad"] | None = _setting(
        None,
        "Sigma",
        "Standard deviation of the noise; for photon noise, at the mean brightness. "
        "'mad' is white Gaussian noise with each channel's wavelet MAD estimate.",
        0,
    )
    gain: float | None = _setting(None, "Gain", "Photon noise: variance = gain × brightness + intercept.", TINY)
    intercept: float | None = _setting(
        None, "Intercept", "Photon noise: read noise² − gain × the camera's offset.", -HUGE
    )
    skew: float | None = _setting(None, "Skew", "Third moment ÷ (2 × variance); gain ÷ 2 for counted photons.", 0)
    read_noise: float | None = _setting(
        None, "Read noise", "Photon noise: standard deviation of the part that is not skewed.", 0
    )
    correlation: tuple[float, float] | None = _setting(
        None, "Correlation Y, X", "Correlation of the noise between next neighbours along Y and X.", -0.5, 0.95
    )
    stripes: tuple[float, float] | None = _setting(
        None, "Row, column sigma", "Standard deviation of the offsets that rows and columns share.", 0
    )
    looks: float | None = _setting(None, "Looks", "Speckle: the number of looks.", 0.5, 1000)
    speckle_scale: Literal["auto", "intensity", "amplitude", "db"] = _setting(
        "auto", "Speckle scale", "What the pixels of a speckled image hold. Decibels are never guessed."
    )
    keep_outliers: bool = _setting(False, "Keep outliers", "Leave hot, dead and struck pixels as they are.")
    ignore: str | None = _setting(None, "Do not look for", f"What not to look for, with commas: {', '.join(FINDINGS)}.")
    remove: str | None = _setting(
        None,
        "Remove even in doubt",
        f"Remove these even if they may be the specimen: {', '.join(REMOVABLE)}.",
    )
    context: int | None = _setting(
        None, "Context (frames)", "The farthest frame that may help another; 0 restores each alone.", 0, 1e9
    )
    register: bool = _setting(False, "Remove motion", "Deliver a movie with its rigid motion removed.")
    by_channel: str | None = _setting(
        None, "By channel", """Noise settings for each channel in turn, as JSON: '[{}, {"sigma": 3}]'."""
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._each_channel()
        for name, choices in (("ignore", FINDINGS), ("remove", REMOVABLE)):
            if isinstance(getattr(self, name), list | tuple | set):
                object.__setattr__(self, name, ",".join(map(str, getattr(self, name))))
            if unknown := _split_names(getattr(self, name)) - {*choices}:
                raise InputError(f"{name} names {', '.join(sorted(unknown))}; choose among {', '.join(choices)}.")
        if both := self._left_alone() & _split_names(self.remove):
            raise InputError(f"The {' and '.join(sorted(both))} cannot be both removed and left alone.")
        if self.register and not self.seeks("motion"):
            raise InputError("The motion cannot be both removed and ignored.")
        kinds = self._implied_kinds()
        if len(kinds) > 1:
            raise InputError(f"The settings describe both {' and '.join(sorted(kinds))} noise; keep one.")
        if self.sigma == "mad" and self.kind != "gaussian":
            raise InputError(f"The wavelet MAD presumes Gaussian noise, but the settings describe {self.kind} noise.")
        if self.sigma is not None and (self.intercept is not None or "speckle" in kinds):
            raise InputError("Give sigma or intercept for photon noise, not both; and looks for speckle.")

    @property
    def has_parameters(self) -> bool:
        """Whether more is given than the type of noise."""
        return any(getattr(self, name) is not None for name in FIGURES)

    def seeks(self, finding: str) -> bool:
        return finding not in _split_names(self.ignore)

    def removes(self, finding: str) -> bool:
        """Return whether the user asked for this to be removed even where it might be the specimen."""
        return finding in _split_names(self.remove)

    def _sigma_without_figure(self) -> Literal["mad"] | None:
        """Return the way in which σ is measured, which holds for other data too. A figure does not."""
        return "mad" if self.sigma == "mad" else None

    def _left_alone(self) -> set[str]:
        ignored = _split_names(self.ignore)
        return ignored | {"outliers"} if self.keep_outliers else ignored

    def for_channel(self, number: int) -> NoiseSettings:
        """With its entry in `by_channel` laid over the others. Red, green and blue count as three."""
        each = self._each_channel()
        if number >= len(each):
            return self
        own = {name: value for name, value in vars(each[number]).items() if value not in (None, "auto")}
        own["keep_outliers"] |= self.keep_outliers
        # What a channel is told of a fault outranks what all are told.
        own["remove"] = _join_names(_split_names(own.get("remove", self.remove)) - each[number]._left_alone())
        own["ignore"] = _join_names(_split_names(own.get("ignore", self.ignore)) - _split_names(own["remove"]))
        own["keep_outliers"] &= "outliers" not in _split_names(own["remove"])
        if each[number].kind not in ("auto", self.kind):
            return NoiseSettings(**own)
        shared = {name: getattr(self, name) for name in ("noise", "speckle_scale", *FIGURES[:-1])}
        if own.keys() & {"sigma", "intercept"}:
            shared |= {"sigma": None, "intercept": None}
        return NoiseSettings(**shared | own)

    def _each_channel(self) -> list[NoiseSettings]:
        try:
            return [NoiseSettings(**given) for given in json.loads(self.by_channel or "[]")]
        except (json.JSONDecodeError, TypeError, RecursionError) as error:
            raise InputError(f"by_channel must be a JSON list of noise settings ({error}).") from error

    def _implied_kinds(self) -> set[str]:
        kinds = {str(self.noise)} - {"auto"}
        if any(value is not None for value in (self.gain, self.intercept, self.skew, self.read_noise)):
            kinds.add("photon")
        if self.looks is not None or self.speckle_scale != "auto":
            kinds.add("speckle")
        return kinds

    @property
    def kind(self) -> str:
        """The type of noise that the settings name or imply. A sigma alone means Gaussian."""
        return next(iter(self._implied_kinds()), "auto" if self.sigma is None else "gaussian")


@dataclass(frozen=True, kw_only=True)
class Settings(NoiseSettings):
    """How to train, besides what is known of the noise. The defaults suit ordinary data."""

    method: Literal["auto", "esure", "sure", "n2n"] = _setting(
        "auto", "Method", "eSURE, SURE or Noise2Noise. 'auto' picks the one that suits the data."
    )
    repeats: str | None = _setting(
        None, "Axis of repeats", "An axis along which the same scene was exposed again; used for training."
    )
    merge: bool = _setting(False, "Merge exposures", "Restore one image from all the exposures together.")
    blind: tuple[float, float] | None = _setting(
        None, "Blind sigma range", "Train on good images for noisier ones, whose sigma lies in this range.", 0
    )
    time: float | None = _setting(None, "Time (s)", "Seconds to train. The result then depends on the machine.", TINY)
    steps: int | None = _setting(None, "Steps", "Steps to train. By default the data decide how many.", 1, 1e9)
    seed: int = _setting(0, "Seed", "The same seed repeats a CPU run exactly, unless a time is given.", 0, 2**31 - 1)
    device: str = _setting(
        "auto", "Device", "auto, cpu, mps, cuda, or cuda:N. auto takes a GPU, unless the job is very short."
    )
    network: Network = _setting(
        "unet", "Network", "The U-Net is fast and has starting weights. DnCNN is the eSURE paper's network."
    )
    from_scratch: bool = _setting(False, "From scratch", "Start from random weights, not the shipped ones.")
    divergence: Literal["auto", "added-noise", "finite-difference", "exact"] = _setting(
        "auto", "Divergence", "How the risk's divergence term is estimated."
    )
    epsilon: float = _setting(0.04, "Epsilon", "Step of the finite difference, as a share of sigma.", 1e-6, 10)
    batch: int | None = _setting(None, "Patches a step", "By default this suits the device.", 1, 4096)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "repeats", self.repeats.upper() if self.repeats else None)
        if self.blind and not (self.blind[0] <= self.blind[1] and self.blind[1] > 0):
            raise InputError(f"blind is {self.blind}; give the lowest sigma and then the highest.")
        if self.blind and self.kind not in ("auto", "gaussian"):
            raise InputError("Blind training is for Gaussian noise only.")

    def for_other_data(self, given: NoiseSettings) -> NoiseSettings:
        """Return the settings with which a model is applied: those `given`, and else what it was told in training.

        It remembers the type of noise, its context, and what to leave alone or remove. The noise is measured anew,
        by the wavelet MAD if it was so in training.
        """
        remembered: dict[str, Any] = {}
        if self.keep_outliers and not given.removes("outliers"):
            remembered["keep_outliers"] = True
        if given.remove is None:
            remembered["remove"] = _join_names(_split_names(self.remove) - given._left_alone())
        if given.context is None:
            remembered["context"] = self.context
        if given.ignore is None:
            ignored = _split_names(self.ignore) - _split_names(given.remove)
            if given.register:
                ignored.discard("motion")
            remembered["ignore"] = _join_names(ignored)
        if given.by_channel is None:
            remembered["by_channel"] = self._by_channel_without_figures(
                keeps_faults=given.ignore is None, keeps_mad=given.kind == "auto"
            )
        if given.kind == "auto":
            remembered["noise"] = "speckle" if self.looks else self.noise
            remembered["speckle_scale"] = self.speckle_scale
            remembered["sigma"] = self._sigma_without_figure()
        return replace(given, **remembered)

    def _by_channel_without_figures(self, *, keeps_faults: bool, keeps_mad: bool) -> str | None:
        """Return what `by_channel` says to leave alone, or to measure by the MAD; or None if that is nothing."""
        entries = []
        for channel in self._each_channel():
            entry: dict[str, Any] = {}
            if keeps_faults:
                entry |= {"ignore": channel.ignore, "keep_outliers": channel.keep_outliers}
            if keeps_mad and channel.sigma == "mad":
                entry["sigma"] = "mad"
            entries.append(entry)
        return json.dumps(entries) if any(any(entry.values()) for entry in entries) else None

    def after_merging(self) -> NoiseSettings:
        """Return what is known of the noise in the image to restore. Figures describe one exposure, not a merge."""
        known = {setting.name: getattr(self, setting.name) for setting in fields(NoiseSettings)}
        if self.merge:
            known |= dict.fromkeys(FIGURES)
            known["sigma"] = self._sigma_without_figure()
            known["by_channel"] = self._by_channel_without_figures(keeps_faults=False, keeps_mad=True)
        return NoiseSettings(**known)


def _like(name: str) -> Any:
    original = Settings.__dataclass_fields__[name]
    return field(default=original.default, metadata=original.metadata)


@dataclass(frozen=True, kw_only=True)
class ReconstructionSettings(Checked):
    """How to reconstruct. The optics and the voxel size are the file's by default."""

    na: float | None = _setting(None, "NA", "The objective's numerical aperture.", *NAS)
    wavelength: tuple[float, ...] | None = _setting(
        None, "Emission (nm)", "The emission wavelength of each channel, in nm. 0 leaves a channel as it is.", 0
    )
    immersion: str | None = _setting(None, "Immersion", f"{', '.join(IMMERSIONS)}, or a refractive index.")
    microscope: Literal["auto", "widefield", "confocal", "two-photon"] = _setting(
        "auto", "Microscope", "'auto' is what the file says, and else widefield."
    )
    excitation: tuple[float, ...] | None = _setting(
        None, "Excitation (nm)", "Confocal and two-photon: each channel's laser, in nm; by default as for GFP.", 0
    )
    pinhole: float | None = _setting(
        None, "Pinhole (AU)", "Confocal: its diameter in Airy units; by default 1.", *PINHOLES
    )
    pixel_size: float | None = _setting(None, "Pixel size (µm)", "Along Y and X, in micrometres.", 1e-4, 1e3)
    z_step: float | None = _setting(None, "Z step (µm)", "Between planes, in micrometres.", 1e-3, 100)
    offset: tuple[float, ...] | None = _setting(
        None, "Offset", "The value of no light, for all channels or for each; measured by default.", -HUGE
    )
    coils: str | None = _setting(None, "Axis of coils", "k-space: the axis of the coils, which the result lacks.")
    sigma: float | None = _setting(
        None, "Sigma", "Standard deviation of the measurements' noise, per component; measured by default.", TINY
    )
    ignore: str | None = _like("ignore")
    remove: str | None = _like("remove")
    iterations: int | None = _setting(None, "Iterations", "By default the solver stops by itself.", 1, 1e5)
    regulariser: float = _setting(
        1.0, "Total variation", "Its weight in training the last denoising, as a multiple of the usual.", 0, 1e6
    )
    time: float | None = _like("time")
    steps: int | None = _like("steps")
    seed: int = _like("seed")
    device: str = _like("device")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "immersion", None if self.immersion is None else str(self.immersion))
        object.__setattr__(self, "coils", self.coils.upper() if self.coils else None)
        faults = NoiseSettings(ignore=self.ignore, remove=self.remove)
        object.__setattr__(self, "ignore", faults.ignore)
        object.__setattr__(self, "remove", faults.remove)
        for name in ("wavelength", "excitation"):
            if not all(each == 0 or WAVELENGTHS[0] <= each <= WAVELENGTHS[1] for each in getattr(self, name) or ()):
                raise InputError(f"{name} is {getattr(self, name)}; give it in nanometres, such as 520.")
        if self.immersion is not None and not INDICES[0] <= self.refractive_index <= INDICES[1]:
            raise InputError(f"immersion is {self.immersion!r}; give {', '.join(IMMERSIONS)} or a refractive index.")

    def for_each_channel(self, name: str, count: int, image: str) -> tuple[float | None, ...]:
        """Of a setting that has one value for all channels, or one for each."""
        values = getattr(self, name) or (None,)
        if len(values) not in (1, count):
            raise InputError(f"{name} has {len(values)} values, but {image} has {count} channels.")
        return values * (count // len(values))

    @property
    def refractive_index(self) -> float:
        """0 if none is given."""
        try:
            return IMMERSIONS.get(str(self.immersion).lower()) or float(self.immersion or 0)
        except ValueError:
            return 0.0


def option_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def as_options(settings: Checked) -> list[str]:
    """Return the command-line options that give these settings."""
    values = {setting.name: getattr(settings, setting.name) for setting in fields(settings)}
    defaults = {setting.name: setting.default for setting in fields(settings)}
    return option_words({name: value for name, value in values.items() if value != defaults[name]})


def option_words(values: Mapping[str, object]) -> list[str]:
    """Spell options out as a command line does. None and False stand for an option that is not given."""
    words = []
    for name, value in values.items():
        if value is None or value is False:
            continue
        words.append(option_name(name))
        if isinstance(value, tuple):
            words += map(str, value)
        elif value is not True:
            words.append(str(value))
    return words
