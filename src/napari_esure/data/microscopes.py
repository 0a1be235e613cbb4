"""Identify the kind of microscope that recorded a channel, from what its file says.

Deconvolution needs the kind to choose a model of the point spread function, or to refuse if it has no such model. Every
file reader gives a channel's mode, illumination and contrast in the words of the OME schema (2016-06).
"""

# The kinds of microscope that other code tests for, as messages name them.
WIDEFIELD = "widefield"
CONFOCAL = "confocal"
TWO_PHOTON = "two-photon"
TIRF = "TIRF"
TRANSMITTED = "transmitted-light"
HARMONIC = "second-harmonic or three-photon"
UNDETERMINED = "undetermined"  # the file shows that the image is not plain widefield, but not what it is instead

# The kind of microscope for each value of OME's AcquisitionMode. It is "" if the mode says nothing about the optics.
OME_MODES = {
    "WideField": WIDEFIELD,
    "LaserScanningConfocalMicroscopy": CONFOCAL,
    "SpinningDiskConfocal": CONFOCAL,
    "SweptFieldConfocal": CONFOCAL,
    "SlitScanConfocal": "slit-scanning",
    "MultiPhotonMicroscopy": TWO_PHOTON,
    "SecondHarmonicGenerationImaging": "second-harmonic",
    "TotalInternalReflection": TIRF,
    "TIRF": TIRF,
    "BrightField": TRANSMITTED,
    "StructuredIllumination": "structured-illumination (SIM)",
    "STED": "STED",
    "SPIM": "light-sheet",
    "SingleMoleculeImaging": "single-molecule",
    "PALM": "single-molecule",
    "STORM": "single-molecule",
    "NearFieldScanningOpticalMicroscopy": "near-field",
    "FluorescenceLifetime": UNDETERMINED,
    "FluorescenceCorrelationSpectroscopy": UNDETERMINED,
    "SpectralImaging": UNDETERMINED,
    "FSM": "",
    "LCM": "",
    "Other": "",
}
# All the modes that a reader may give: those of OME, and some that its schema has no word for.
MODES = {
    **OME_MODES,
    "PhotonReassignment": "photon-reassignment (Airyscan, SoRa or iSIM)",
    "Electron": "electron or ion",
    "Mixed": UNDETERMINED,  # the file's channels have different modes, and it is not known which applies here
}
# The values of OME's IlluminationType.
ILLUMINATIONS = ("Transmitted", "Epifluorescence", "Oblique", "NonLinear", "Other")
# The values of OME's ContrastMethod: those that imply transmitted light, and then all of them.
TRANSMITTED_CONTRASTS = (
    "Brightfield",
    "Phase",
    "DIC",
    "HoffmanModulation",
    "ObliqueIllumination",
    "PolarizedLight",
    "Darkfield",
)
CONTRASTS = (*TRANSMITTED_CONTRASTS, "Fluorescence", "Other")

MIN_TWO_PHOTON_LASER = 680  # nm; the short end of a titanium-sapphire laser's range
# The ratio of the excitation to the emission wavelength above which the emitted photons clearly have more energy than
# the laser's.
# A ratio nearer to 1 is reflected light, or comes from a filter whose centre is only roughly stated.
MIN_ANTI_STOKES_RATIO = 1.05
# A second harmonic has half of the laser's wavelength. A narrow filter that detects it may be centred this far above
# that half. The value is a judgement: with a larger one, more fluorescence is taken for a harmonic.
HARMONIC_TOLERANCE = 10  # nm


def identify_microscope(
    *, mode: str, illumination: str, contrast: str, excitation: float, emission: float, has_pinhole: bool
) -> str:
    """Name the kind of microscope, or return "" if nothing shows it. Wavelengths are in nm, and 0 if unknown.

    The mode alone does not decide, since programs often state the instrument's mode for all of its channels: a
    confocal microscope also has a detector of transmitted light, and may have an infrared laser.
    """
    stated_kind = MODES.get(mode, "")
    may_be_overruled = stated_kind in ("", WIDEFIELD, CONFOCAL, TWO_PHOTON, TIRF, UNDETERMINED)
    if not may_be_overruled:
        return stated_kind
    if _is_transmitted(illumination, contrast):
        return TRANSMITTED
    if stated_kind == TWO_PHOTON or illumination == "NonLinear" or needs_several_photons(excitation, emission):
        if excitation >= MIN_TWO_PHOTON_LASER and 0 < emission <= excitation / 2 + HARMONIC_TOLERANCE:
            return HARMONIC
        return UNDETERMINED if stated_kind in (WIDEFIELD, TIRF) else TWO_PHOTON
    if not stated_kind and has_pinhole:
        return CONFOCAL
    return stated_kind


def needs_several_photons(excitation: float, emission: float) -> bool:
    """Tell whether the laser is infrared, and one of its photons has too little energy for the emission."""
    return excitation >= MIN_TWO_PHOTON_LASER and is_anti_stokes(excitation, emission)


def is_anti_stokes(excitation: float, emission: float) -> bool:
    """Tell whether the emission is known, and is clearly shorter than the excitation."""
    return 0 < emission * MIN_ANTI_STOKES_RATIO < excitation


def _is_transmitted(illumination: str, contrast: str) -> bool:
    if illumination == "Oblique":  # fluorescence may be lit obliquely too
        return contrast != "Fluorescence"
    return illumination == "Transmitted" or contrast in TRANSMITTED_CONTRASTS
