"""The settings that a user can give: of the noise, of the training, and of a reconstruction.

Each is declared once, as a field with its default, label, help text and bounds. The command line's options, the napari
widgets and the library's checks are all made from those declarations, and model files store the values.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, Literal, get_args, get_origin, get_type_hints

from napari_esure.errors import InputError

# The families of noise, each with a module in noise/. "photon" is Poisson-Gaussian noise. Where several families
# explain the data, the last in this list is taken.
Family = Literal["gaussian", "photon", "speckle", "rician"]
# What the analysis looks for besides the noise model. The setting `ignore` turns each search off.
FINDINGS = ("outliers", "offsets", "periodic-gain", "ripple", "noise-map", "jpeg", "motion", "labels")
# The faults of a detector that a specimen can look like. In doubt they are kept, unless `remove` names them.
REMOVABLE = ("outliers", "offsets", "ripple")

# With fewer channels than this, they are taken for separate stains, and are never denoised together unless asked.
MIN_JOINED_CHANNELS = 8

Network = Literal["unet", "dncnn"]
# The names that messages and reports give to the values of the settings `network` and `method`.
NETWORK_NAMES = {"unet": "U-Net", "dncnn": "DnCNN"}
METHOD_NAMES = {"esure": "eSURE", "sure": "SURE", "n2n": "Noise2Noise"}

# The settings that give the noise's parameters as numbers. Unlike its family, they hold for one image only.
NOISE_PARAMETERS = ("sigma", "gain", "intercept", "skew", "read_noise", "correlation", "stripes", "looks")
# The settings that describe the microscope.
OPTICS_SETTINGS = ("na", "wavelength", "immersion", "microscope", "excitation", "pinhole")
SPECIMEN_SETTINGS = ("sample_index", "depth")
MAX_DEPTH = 2000  # µm, which is beyond the working distance of an objective of high aperture
# The refractive index of each usual immersion medium.
IMMERSIONS = {"air": 1.0, "water": 1.333, "silicone": 1.406, "glycerol": 1.46, "oil": 1.515}

# The lowest and the highest value that any light microscope has. A value outside is a mistake, often of the unit.
NA_RANGE = (0.01, 1.8)
REFRACTIVE_INDEX_RANGE = (1.0, 1.9)
WAVELENGTH_RANGE = (200, 2500)  # nm
PINHOLE_RANGE = (0.01, 20)  # Airy units

# The correlation of the noise between adjacent pixels that can be given. Noise that is more alike than this is hardly
# told from the specimen, and a correlation with the next pixel alone cannot be lower.
CORRELATION_RANGE = (-0.5, 0.95)

# The bounds of numbers that have no natural ones. Within them, even a fourth power fits in float64.
MIN_POSITIVE = 1e-70
MAX_MAGNITUDE = 1e70


def _setting(
    default: Any, label: str, help: str, *, minimum: float | None = None, maximum: float = MAX_MAGNITUDE
) -> Any:
    """Declare a field, with its `label` in the widgets and its `help` for tooltips and the command line.

    A setting with a `minimum` is numeric, and `CheckedSettings` enforces its bounds. They are wide, and only refuse
    nonsense.
    """
    return field(default=default, metadata={"label": label, "help": help, "minimum": minimum, "maximum": maximum})


def _split_names(text: str | None) -> set[str]:
    return set(str(text or "").replace(",", " ").split())


def _join_names(names: Iterable[str]) -> str | None:
    return ",".join(sorted(names)) or None


def list_tuple_members(hint: Any) -> tuple[Any, ...]:
    """Return the types of the members, if a setting with this type hint may be a tuple; and else an empty tuple.

    They end in an ellipsis if the tuple may have any length.
    """
    return next((get_args(kind) for kind in get_args(hint) if get_origin(kind) is tuple), ())


def list_literal_words(hint: Any) -> tuple[str, ...]:
    """Return the words that a setting with this type hint takes in place of a number, such as "mad" for sigma."""
    return next((get_args(kind) for kind in get_args(hint) if get_origin(kind) is Literal), ())


# Evaluating the hints is slow, and settings are copied several times for each image.
_get_hints: Callable[[type], dict[str, Any]] = functools.cache(get_type_hints)


@dataclass(frozen=True, kw_only=True)
class CheckedSettings:
    """The base of all settings. It checks each field against its type hint and its bounds, and raises `InputError`."""

    def __post_init__(self) -> None:
        hints = _get_hints(type(self))
        for setting in fields(self):
            name = setting.name
            value = getattr(self, name)
            hint = hints[name]
            if get_origin(hint) is Literal and value not in get_args(hint):
                raise InputError(f"{name} is {value!r}; choose one of {', '.join(get_args(hint))}.")
            minimum = setting.metadata["minimum"]
            is_word = isinstance(value, str) and value in list_literal_words(hint)
            if minimum is None or value is None or is_word:
                continue
            numbers = _list_numbers(name, value, hint)
            _check_bounds(name, value, numbers, minimum, setting.metadata["maximum"])
            object.__setattr__(self, name, _to_plain_numbers(numbers, hint))


def _list_numbers(name: str, value: Any, hint: Any) -> list[Any]:
    """Return the numbers in a setting's value, having checked that there are as many as its type hint asks for."""
    numbers = list(value) if isinstance(value, Iterable) else [value]
    members = list_tuple_members(hint)
    has_any_length = ... in members
    expected_count = max(len(numbers) if has_any_length else len(members), 1)
    if len(numbers) != expected_count or not all(isinstance(number, Real) for number in numbers):
        allowed = ["two numbers" if expected_count == 2 else "a number", *map(repr, list_literal_words(hint))]
        raise InputError(f"{name} is {value!r}; it must be {' or '.join(allowed)}.")
    return numbers


def _check_bounds(name: str, value: Any, numbers: list[Any], minimum: float, maximum: float) -> None:
    # NumPy would compare in a number's own precision, in which the widest bounds overflow.
    numbers = [number.item() if hasattr(number, "item") else number for number in numbers]
    if all(minimum <= number <= maximum for number in numbers):
        return
    is_maximum_irrelevant = maximum == MAX_MAGNITUDE and max(numbers) < MAX_MAGNITUDE
    if not is_maximum_irrelevant:
        requirement = f"between {minimum:g} and {maximum:g}"
    elif minimum == MIN_POSITIVE:
        requirement = "positive"
    else:
        requirement = f"at least {minimum:g}"
    raise InputError(f"{name} is {value}; it must be {requirement}.")


def _to_plain_numbers(numbers: list[Any], hint: Any) -> Any:
    """Return a Python number or a tuple of them, whatever NumPy types were passed, so that model files can hold it."""
    convert = int if int in (hint, *get_args(hint)) else float
    plain = tuple(map(convert, numbers))
    return plain if list_tuple_members(hint) else plain[0]


@dataclass(frozen=True, kw_only=True)
class NoiseSettings(CheckedSettings):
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
        minimum=0,
    )
    gain: float | None = _setting(
        None, "Gain", "Photon noise: variance = gain × brightness + intercept.", minimum=MIN_POSITIVE
    )
    intercept: float | None = _setting(
        None, "Intercept", "Photon noise: read noise² − gain × the camera's offset.", minimum=-MAX_MAGNITUDE
    )
    skew: float | None = _setting(
        None, "Skew", "Third moment ÷ (2 × variance); gain ÷ 2 for counted photons.", minimum=0
    )
    read_noise: float | None = _setting(
        None, "Read noise", "Photon noise: standard deviation of the part that is not skewed.", minimum=0
    )
    correlation: tuple[float, float] | None = _setting(
        None,
        "Correlation Y, X",
        "Correlation of the noise between next neighbours along Y and X.",
        minimum=CORRELATION_RANGE[0],
        maximum=CORRELATION_RANGE[1],
    )
    stripes: tuple[float, float] | None = _setting(
        None, "Row, column sigma", "Standard deviation of the offsets that rows and columns share.", minimum=0
    )
    looks: float | None = _setting(None, "Looks", "Speckle: the number of looks.", minimum=0.5, maximum=1000)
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
        None,
        "Context (frames)",
        "The farthest frame that may help another; 0 restores each alone.",
        minimum=0,
        maximum=1e9,
    )
    register: bool = _setting(False, "Remove motion", "Deliver a movie with its rigid motion removed.")
    joint: Literal["auto", "none", "C", "T", "Z", "Q"] = _setting(
        "auto",
        "Denoise together",
        "The axis whose planes are denoised together, such as a spectrum. "
        f"'auto' joins {MIN_JOINED_CHANNELS} or more channels where the data show that it helps.",
    )
    by_channel: str | None = _setting(
        None, "By channel", """Noise settings for each channel in turn, as JSON: '[{}, {"sigma": 3}]'."""
    )

    def __post_init__(self) -> None:
        if isinstance(self.joint, str) and len(self.joint) == 1:  # like any axis, it may be given in lower case
            object.__setattr__(self, "joint", self.joint.upper())
        super().__post_init__()
        self._parse_by_channel()  # to refuse bad JSON at once
        self._check_findings()
        self._check_family()

    def _check_findings(self) -> None:
        """Check `ignore` and `remove`, and turn a list of names in either into a string with commas."""
        for name, choices in (("ignore", FINDINGS), ("remove", REMOVABLE)):
            if isinstance(getattr(self, name), list | tuple | set):
                object.__setattr__(self, name, ",".join(map(str, getattr(self, name))))
            unknown = _split_names(getattr(self, name)) - set(choices)
            if unknown:
                raise InputError(f"{name} names {', '.join(sorted(unknown))}; choose among {', '.join(choices)}.")
        contradictory = self._findings_left_alone & _split_names(self.remove)
        if contradictory:
            raise InputError(f"The {' and '.join(sorted(contradictory))} cannot be both removed and left alone.")
        if self.register and not self.seeks("motion"):
            raise InputError("The motion cannot be both removed and ignored.")

    def _check_family(self) -> None:
        """Check that the parameters which are given belong to one family of noise, and do not overdetermine it."""
        families = self._implied_families
        if len(families) > 1:
            raise InputError(f"The settings describe both {' and '.join(sorted(families))} noise; keep one.")
        if self.sigma == "mad" and self.kind != "gaussian":
            raise InputError(f"The wavelet MAD presumes Gaussian noise, but the settings describe {self.kind} noise.")
        if self.sigma is not None and (self.intercept is not None or "speckle" in families):
            raise InputError("Give sigma or intercept for photon noise, not both; and looks for speckle.")

    @property
    def has_parameters(self) -> bool:
        """Whether more is given of the noise than its family."""
        return self.by_channel is not None or any(getattr(self, name) is not None for name in NOISE_PARAMETERS)

    @property
    def kind(self) -> str:
        """The family of noise that the settings name or imply, or "auto". A sigma alone means Gaussian."""
        families = self._implied_families
        if families:
            return families.pop()
        return "auto" if self.sigma is None else "gaussian"

    @property
    def _implied_families(self) -> set[str]:
        families = {str(self.noise)} - {"auto"}
        if any(value is not None for value in (self.gain, self.intercept, self.skew, self.read_noise)):
            families.add("photon")
        if self.looks is not None or self.speckle_scale != "auto":
            families.add("speckle")
        return families

    @property
    def _sigma_method(self) -> Literal["mad"] | None:
        """The setting `sigma` if it names a way to measure σ, which holds for other data too. A number does not."""
        return "mad" if self.sigma == "mad" else None

    @property
    def _findings_left_alone(self) -> set[str]:
        ignored = _split_names(self.ignore)
        return ignored | {"outliers"} if self.keep_outliers else ignored

    def seeks(self, finding: str) -> bool:
        """Return whether the analysis should look for one of the `FINDINGS`."""
        return finding not in _split_names(self.ignore)

    def removes(self, finding: str) -> bool:
        """Return whether the user asked for a fault to be removed even where it might be the specimen."""
        return finding in _split_names(self.remove)

    def for_channel(self, number: int) -> NoiseSettings:
        """Return the settings for one channel: its entry in `by_channel`, laid over the settings for all channels.

        Red, green and blue count as three channels.
        """
        entries = self._parse_by_channel()
        if number >= len(entries):
            return self
        entry = entries[number]
        own = {name: value for name, value in vars(entry).items() if value not in (None, "auto")}

        # What the entry says of a fault outranks what is said for all channels.
        removed = _split_names(own.get("remove", self.remove)) - entry._findings_left_alone
        ignored = _split_names(own.get("ignore", self.ignore)) - removed
        own["remove"] = _join_names(removed)
        own["ignore"] = _join_names(ignored)
        own["keep_outliers"] |= self.keep_outliers
        own["keep_outliers"] &= "outliers" not in removed

        if entry.kind not in ("auto", self.kind):  # the common parameters are of another family
            return NoiseSettings(**own)
        common = {name: getattr(self, name) for name in ("noise", "speckle_scale", *NOISE_PARAMETERS)}
        if own.keys() & {"sigma", "intercept"}:  # either one fixes the noise level, so it replaces both
            common |= {"sigma": None, "intercept": None}
        return NoiseSettings(**(common | own))

    def _parse_by_channel(self) -> list[NoiseSettings]:
        try:
            return [NoiseSettings(**given) for given in json.loads(self.by_channel or "[]")]
        except (json.JSONDecodeError, TypeError, RecursionError) as error:
            raise InputError(f"by_channel must be a JSON list of noise settings ({error}).") from error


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
        None, "Blind sigma range", "Train on good images for noisier ones, whose sigma lies in this range.", minimum=0
    )
    time: float | None = _setting(
        None, "Time (s)", "Seconds to train. The result then depends on the machine.", minimum=MIN_POSITIVE
    )
    steps: int | None = _setting(
        None, "Steps", "Steps to train. By default the data decide how many.", minimum=1, maximum=1e9
    )
    seed: int = _setting(
        0, "Seed", "The same seed repeats a CPU run exactly, unless a time is given.", minimum=0, maximum=2**31 - 1
    )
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
    epsilon: float = _setting(
        0.04, "Epsilon", "Step of the finite difference, as a share of sigma.", minimum=1e-6, maximum=10
    )
    batch: int | None = _setting(None, "Patches a step", "By default this suits the device.", minimum=1, maximum=4096)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "repeats", self.repeats.upper() if self.repeats else None)
        if self.blind and not (self.blind[0] <= self.blind[1] and self.blind[1] > 0):
            raise InputError(f"blind is {self.blind}; give the lowest sigma and then the highest.")
        if self.blind and self.kind not in ("auto", "gaussian"):
            raise InputError("Blind training is for Gaussian noise only.")

    def for_other_data(self, given: NoiseSettings) -> NoiseSettings:
        """Return the settings with which a model is applied: those `given`, and else what it was told in training.

        It remembers the type of noise, its context, the joint axis, and what to leave alone or remove. The noise
        is measured anew, by the wavelet MAD if it was so in training.
        """
        remembered: dict[str, Any] = {}
        if self.keep_outliers and not given.removes("outliers"):
            remembered["keep_outliers"] = True
        if given.remove is None:
            remembered["remove"] = _join_names(_split_names(self.remove) - given._findings_left_alone)
        if given.context is None:
            remembered["context"] = self.context
        if given.joint == "auto":
            remembered["joint"] = self.joint
        if given.ignore is None:
            ignored = _split_names(self.ignore) - _split_names(given.remove)
            if given.register:
                ignored.discard("motion")
            remembered["ignore"] = _join_names(ignored)
        if given.by_channel is None:
            remembered["by_channel"] = self._strip_by_channel(
                keeps_faults=given.ignore is None, keeps_mad=given.kind == "auto"
            )
        if given.kind == "auto":
            remembered["noise"] = "speckle" if self.looks else self.noise
            remembered["speckle_scale"] = self.speckle_scale
            remembered["sigma"] = self._sigma_method
        return replace(given, **remembered)

    def _strip_by_channel(self, *, keeps_faults: bool, keeps_mad: bool) -> str | None:
        """Return `by_channel` without the noise's parameters, or None if nothing else is in it.

        With `keeps_faults` it still says which faults to leave alone, and with `keeps_mad` where σ is the wavelet MAD.
        """
        entries = []
        for channel in self._parse_by_channel():
            entry: dict[str, Any] = {}
            if keeps_faults:
                entry |= {"ignore": channel.ignore, "keep_outliers": channel.keep_outliers}
            if keeps_mad and channel.sigma == "mad":
                entry["sigma"] = "mad"
            entries.append(entry)
        says_anything = any(any(entry.values()) for entry in entries)
        return json.dumps(entries) if says_anything else None

    def after_merging(self) -> NoiseSettings:
        """Return the noise settings for the image that is restored.

        If exposures are merged, the given parameters are dropped, since they describe a single exposure.
        """
        values = {setting.name: getattr(self, setting.name) for setting in fields(NoiseSettings)}
        if self.merge:
            values |= dict.fromkeys(NOISE_PARAMETERS, None)
            values["sigma"] = self._sigma_method
            values["by_channel"] = self._strip_by_channel(keeps_faults=False, keeps_mad=True)
        return NoiseSettings(**values)


def _copy_setting(name: str) -> Any:
    """Declare a field with the default, the label, the help and the bounds that it has in `Settings`."""
    original = Settings.__dataclass_fields__[name]
    return field(default=original.default, metadata=original.metadata)


@dataclass(frozen=True, kw_only=True)
class ReconstructionSettings(CheckedSettings):
    """How to reconstruct. The optics and the voxel size are the file's by default."""

    na: float | None = _setting(
        None, "NA", "The objective's numerical aperture.", minimum=NA_RANGE[0], maximum=NA_RANGE[1]
    )
    wavelength: tuple[float, ...] | None = _setting(
        None, "Emission (nm)", "The emission wavelength of each channel, in nm. 0 leaves a channel as it is.", minimum=0
    )
    immersion: str | None = _setting(None, "Immersion", f"{', '.join(IMMERSIONS)}, or a refractive index.")
    microscope: Literal["auto", "widefield", "confocal", "two-photon"] = _setting(
        "auto", "Microscope", "'auto' is what the file says, and else widefield."
    )
    excitation: tuple[float, ...] | None = _setting(
        None,
        "Excitation (nm)",
        "Confocal and two-photon: each channel's laser, in nm; by default as for GFP.",
        minimum=0,
    )
    pinhole: float | None = _setting(
        None,
        "Pinhole (AU)",
        "Confocal: its diameter in Airy units; by default 1.",
        minimum=PINHOLE_RANGE[0],
        maximum=PINHOLE_RANGE[1],
    )
    sample_index: float | None = _setting(
        None,
        "Sample index",
        "The specimen's refractive index: 1.33 for water, about 1.38 for cells, 1.45 to 1.52 for mounting media.",
        minimum=REFRACTIVE_INDEX_RANGE[0],
        maximum=REFRACTIVE_INDEX_RANGE[1],
    )
    depth: float | None = _setting(
        None,
        "Depth (µm)",
        "Of the stack's middle under the coverslip. By default the aberration is fitted; 0 gives a perfect PSF.",
        minimum=0,
        maximum=MAX_DEPTH,
    )
    pixel_size: float | None = _setting(
        None, "Pixel size (µm)", "Along Y and X, in micrometres.", minimum=1e-4, maximum=1e3
    )
    z_step: float | None = _setting(None, "Z step (µm)", "Between planes, in micrometres.", minimum=1e-3, maximum=100)
    offset: tuple[float, ...] | None = _setting(
        None,
        "Offset",
        "The value of no light, for all channels or for each; measured by default.",
        minimum=-MAX_MAGNITUDE,
    )
    coils: str | None = _setting(None, "Axis of coils", "k-space: the axis of the coils, which the result lacks.")
    sigma: float | None = _setting(
        None,
        "Sigma",
        "Standard deviation of the measurements' noise, per component; measured by default.",
        minimum=MIN_POSITIVE,
    )
    ignore: str | None = _copy_setting("ignore")
    remove: str | None = _copy_setting("remove")
    iterations: int | None = _setting(
        None, "Iterations", "By default the solver stops by itself.", minimum=1, maximum=1e5
    )
    regulariser: float = _setting(
        1.0,
        "Total variation",
        "Its weight in training the last denoising, as a multiple of the usual.",
        minimum=0,
        maximum=1e6,
    )
    time: float | None = _copy_setting("time")
    steps: int | None = _copy_setting("steps")
    seed: int = _copy_setting("seed")
    device: str = _copy_setting("device")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "immersion", None if self.immersion is None else str(self.immersion))
        object.__setattr__(self, "coils", self.coils.upper() if self.coils else None)
        faults = NoiseSettings(ignore=self.ignore, remove=self.remove)  # which checks and normalises them
        object.__setattr__(self, "ignore", faults.ignore)
        object.__setattr__(self, "remove", faults.remove)
        shortest, longest = WAVELENGTH_RANGE
        for name in ("wavelength", "excitation"):
            wavelengths = getattr(self, name) or ()
            if not all(each == 0 or shortest <= each <= longest for each in wavelengths):
                raise InputError(f"{name} is {wavelengths}; give it in nanometres, such as 520.")
        if self.depth and not self.sample_index:
            raise InputError("The aberration at a depth depends on the specimen. Give --sample-index too.")
        lowest, highest = REFRACTIVE_INDEX_RANGE
        if self.immersion is not None and not lowest <= self.refractive_index <= highest:
            raise InputError(f"immersion is {self.immersion!r}; give {', '.join(IMMERSIONS)} or a refractive index.")

    def for_each_channel(self, name: str, count: int, image: str) -> tuple[float | None, ...]:
        """Return a value for each of `count` channels, from a setting that has one for all channels or one for each.

        The values are None if the setting is not given. `image` names the image in an error message.
        """
        values = getattr(self, name) or (None,)
        if len(values) not in (1, count):
            raise InputError(f"{name} has {len(values)} values, but {image} has {count} channels.")
        return values * (count // len(values))

    @property
    def refractive_index(self) -> float:
        """The refractive index that `immersion` names or states, or 0 if it does neither."""
        try:
            return IMMERSIONS.get(str(self.immersion).lower()) or float(self.immersion or 0)
        except ValueError:
            return 0.0


def to_option_name(setting: str) -> str:
    """Return the command-line option for a setting, such as "--read-noise" for "read_noise"."""
    return "--" + setting.replace("_", "-")


def as_options(settings: CheckedSettings) -> list[str]:
    """Return the command-line options that give these settings, leaving out those that have their default."""
    values = {setting.name: getattr(settings, setting.name) for setting in fields(settings)}
    defaults = {setting.name: setting.default for setting in fields(settings)}
    return to_option_words({name: value for name, value in values.items() if value != defaults[name]})


def to_option_words(values: Mapping[str, object]) -> list[str]:
    """Spell options out as a command line does. None and False stand for an option that is not given."""
    words = []
    for name, value in values.items():
        if value is None or value is False:
            continue
        words.append(to_option_name(name))
        if isinstance(value, tuple):
            words += map(str, value)
        elif value is not True:
            words.append(str(value))
    return words
