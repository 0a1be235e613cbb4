"""Refusing a TIFF that is damaged or cut short.

tifffile is lenient. For most damage it only logs a warning, and then returns fewer planes, zeros, or no calibration,
which would give a wrong result without notice. So its log is captured while it reads the headers, and the messages
that mean lost data are raised as an InputError.
"""

import logging
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tifffile

from napari_esure.errors import InputError
from napari_esure.io.formats.tiff import geotiff

# What tifffile logs when pages are lost
_LOGGED_DAMAGE = re.compile(
    "invalid (page offset|offset to .*page|circular)|corrupted (tag list|file)|failed to reshape"
)
# What tifffile raises when a page's list of tags is broken
_RAISED_DAMAGE = re.compile("corrupted|suspicious number of tags|requires a buffer")
# What tifffile logs when the value of one tag lies outside the file
_LOST_TAG = re.compile(r"TiffTag (?P<code>\d+) @\d+> invalid value offset")

_FIRST_PRIVATE_TAG = 32768  # the TIFF standard leaves the codes from here on to vendors
# The private tags that hold an image's layout or calibration. Cameras often leave others that point nowhere, which does
# no harm.
_NEEDED_PRIVATE_TAGS = (
    33628,  # MetaMorph STK: UIC1
    33629,  # MetaMorph STK: UIC2
    34412,  # Zeiss LSM: CZ_LSMINFO
    50838,  # ImageJ: IJMetadataByteCounts
    50839,  # ImageJ: IJMetadata
    *geotiff.GEOTIFF_TAGS,
)
_LOGGER_LOCK = threading.Lock()  # tifffile has one logger, which only one thread may alter at a time


@contextmanager
def refuse_damage(path: Path) -> Iterator[None]:
    """Raise an InputError at the end of the ``with`` block, if tifffile reported damage within it."""
    with _capture_log() as messages:
        raised_damage = []
        try:
            yield
        except (tifffile.TiffFileError, struct.error) as error:
            if _RAISED_DAMAGE.search(str(error)):
                raised_damage.append(str(error))
            raise
        finally:
            # This replaces any error that the block raised, since the damage is its cause.
            logged_damage = [message for message in messages if _is_damage(message)]
            damage = logged_damage + raised_damage
            if damage:
                raise InputError(f"{path} is damaged or cut short: {damage[0]}.")


@contextmanager
def _capture_log() -> Iterator[list[str]]:
    """Yield a list that collects the warnings that tifffile logs in this thread, in place of showing them."""
    messages: list[str] = []
    own_thread = threading.get_ident()
    logger = logging.getLogger("tifffile")

    def capture(record: logging.LogRecord) -> bool:
        """Keep a record of this thread. As a logging filter, return whether the record is to be passed on."""
        if threading.get_ident() != own_thread:
            return True
        messages.append(record.getMessage())
        return False

    with _LOGGER_LOCK:
        # Many programs silence tifffile, by its level or by `logging.disable`. Giving the logger an `isEnabledFor` of
        # its own overrides both.
        was_disabled = logger.disabled
        logger.disabled = False
        vars(logger)["isEnabledFor"] = lambda level: level >= logging.WARNING
        logger.addFilter(capture)
        try:
            yield messages
        finally:
            logger.removeFilter(capture)
            logger.disabled = was_disabled
            del vars(logger)["isEnabledFor"]


def _is_damage(message: str) -> bool:
    """Tell whether a logged message means that pixels, or metadata that are needed, have been lost."""
    if lost_tag := _LOST_TAG.search(message):
        code = int(lost_tag["code"])
        return code < _FIRST_PRIVATE_TAG or code in _NEEDED_PRIVATE_TAGS
    return bool(_LOGGED_DAMAGE.search(message))
