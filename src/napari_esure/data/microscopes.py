"""The kind of microscope that recorded a channel, from what its file says.

Every reader gives a channel's mode, illumination and contrast in the words of the OME schema (2016-06).
"""

WIDEFIELD = "widefield"
CONFOCAL = "confocal"
TWO_PHOTON = "two-photon"
TIRF = "TIRF"
TRANSMITTED = "transmitted-light"
HARMONIC = "second-harmonic or three-photon"
UNDETERMINED = "undetermined"  # the file shows that it is no plain widefield image, but not what it is

# The values of OME's AcquisitionMode. The last three say nothing about the optics.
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
# With the modes that the schema has no word for.
MODES = {
    **OME_MODES,
    "PhotonReassignment": "photon-reassignment (Airyscan, SoRa or iSIM)",
    "Electron": "electron or ion",
    "Mixed": UNDETERMINED,  # one of several channels that differ, and it is not known which
}
ILLUMINATIONS = ("Transmitted", "Epifluorescence", "Oblique", "NonLinear", "Other")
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
MIN_ANTI_STOKES_RATIO = 1.05  # excitation over emission; nearer to 1 it is reflection, or a filter's rough centre
HARMONIC_TOLERANCE = 10  # nm; how far a narrow filter's centre may lie above half of the laser's wavelength


def identify_microscope(
    *, mode: str, illumination: str, contrast: str, excitation: float, emission: float, has_pinhole: bool
) -> str:
    """Name the kind of microscope, or return "" if nothing shows it. Unknown wavelengths are 0.

    The mode alone does not decide, since programs often state that of the instrument for all of its channels: a
    confocal microscope also has a detector of transmitted light, and may have an infrared laser.
    """
    named = MODES.get(mode, "")
    if named not in ("", WIDEFIELD, CONFOCAL, TWO_PHOTON, TIRF, UNDETERMINED):
        return named
    if _is_transmitted(illumination, contrast):
        return TRANSMITTED
    if named == TWO_PHOTON or illumination == "NonLinear" or needs_several_photons(excitation, emission):
        if excitation >= MIN_TWO_PHOTON_LASER and 0 < emission <= excitation / 2 + HARMONIC_TOLERANCE:
            return HARMONIC
        return UNDETERMINED if named in (WIDEFIELD, TIRF) else TWO_PHOTON
    if not named and has_pinhole:
        return CONFOCAL
    return named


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
