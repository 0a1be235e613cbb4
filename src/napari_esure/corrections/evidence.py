"""Decide whether a suspected fault of the detector is removed. The rule is that what may be the specimen is kept.

A fault that stays in a result is visible, and was in the input too. A specimen that is removed is gone, and the user
cannot know. So a fault is removed only on evidence that a specimen could not give, or if the user asks for it.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

from napari_esure.data.correction import Correction, KeptFault

logger = logging.getLogger(__name__)

# The thresholds of the statistical tests, in standard errors.
SIGNIFICANT_Z_SCORE = 4.0  # noise alone exceeds this in 3 of 100,000 tests
SUGGESTIVE_Z_SCORE = 2.0  # this is enough for a sign of the specimen, since the burden of proof is on the fault


class Evidence(NamedTuple):
    """The verdict on a suspected fault.

    Attributes
    ----------
    shows_fault
        Whether the suspected fault is shown to come from the detector, and not from the specimen.
    reason
        Why or why not, as a clause for the log.
    """

    shows_fault: bool
    reason: str


# The verdicts that several kinds of fault share.
NO_EVIDENCE = Evidence(False, "the image has too little other detail, or too sharp, to show what the optics allow")
SHARPER_THAN_OPTICS = Evidence(True, "it is sharper than the rest of the image shows the optics to be")
STAYS_IN_PLACE = Evidence(True, "it stays in place while the scene changes")


class Finding(NamedTuple):
    """A suspected fault: the correction that would take it out, and the evidence on whether to do so."""

    correction: Correction
    evidence: Evidence


def decide(finding: Finding, *, is_requested: bool) -> Correction:
    """Return the correction to make. It changes nothing unless there is evidence, or the user requested it.

    Without either it is a `KeptFault`, which leaves the pixels as they are but hides the fault from the noise estimate.
    """
    correction, evidence = finding
    if evidence.shows_fault:
        fate = "corrected"
        correction = replace(correction, is_requested=is_requested)
    elif is_requested:
        fate = "corrected on request"
        correction = replace(correction, is_requested=True, is_forced=True)
    else:
        fate = "kept"
        correction = KeptFault(suspect=correction, component=correction.component)
    logger.debug("%s: %s; %s", finding.correction.describe() or f"any {finding.correction.name}", fate, evidence.reason)
    return correction
