"""Telling a damaged or cut TIFF from what tifffile says while it reads the headers."""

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

# tifffile only logs these, and then returns fewer planes, zeros, or no calibration.
_DAMAGE = re.compile("invalid (page offset|offset to .*page|circular)|corrupted (tag list|file)|failed to reshape")
_BROKEN_LIST = re.compile("corrupted|suspicious number of tags|requires a buffer")  # and it raises these
_LOST_TAG = re.compile(r"TiffTag (\d+) @\d+> invalid value offset")
_NEEDED_PRIVATE_TAGS = (33628, 33629, 34412, 50838, 50839, *geotiff.TAGS)  # of STK, LSM and ImageJ
_FIRST_PRIVATE_TAG = 32768  # by the TIFF standard
_ONE_LISTENER = threading.Lock()


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    with _overheard() as messages:
        complaints = []
        try:
            yield
        except (tifffile.TiffFileError, struct.error) as error:
            complaints += [str(error)] if _BROKEN_LIST.search(str(error)) else []
            raise
        finally:
            if complaints := [*filter(_is_damage, messages), *complaints]:  # the cause of any error that followed, too
                raise InputError(f"{path} is damaged or cut short: {complaints[0]}.")


@contextmanager
def _overheard() -> Iterator[list[str]]:
    """What tifffile logs in this thread, even if the program has silenced it, as many do."""

    def listen(record: logging.LogRecord) -> bool:
        if is_ours := threading.get_ident() == thread:
            messages.append(record.getMessage())
        return not is_ours

    messages: list[str] = []
    thread, logger = threading.get_ident(), logging.getLogger("tifffile")
    with _ONE_LISTENER:
        was_disabled = logger.disabled
        vars(logger).update(disabled=False, isEnabledFor=lambda level: level >= logging.WARNING)
        logger.addFilter(listen)
        try:
            yield messages
        finally:
            logger.removeFilter(listen)
            logger.disabled = was_disabled
            del vars(logger)["isEnabledFor"]


def _is_damage(message: str) -> bool:
    """Cameras often leave private tags that point nowhere, which does no harm."""
    if lost := _LOST_TAG.search(message):
        return int(lost[1]) < _FIRST_PRIVATE_TAG or int(lost[1]) in _NEEDED_PRIVATE_TAGS
    return bool(_DAMAGE.search(message))
