"""Record how a result was made, so that the header of its file can say so."""

import json
from dataclasses import replace
from typing import Any

from napari_esure import __version__
from napari_esure.data.stack import Stack
from napari_esure.settings import CheckedSettings, as_options


def with_record(result: Stack, job: str, settings: CheckedSettings, **facts: Any) -> Stack:
    """Return a result that carries its record, as JSON text in ``extras["record"]``.

    The record names the software, the source, the `job` (such as "denoised"), the command-line options that give the
    `settings`, and any further `facts`.
    """
    record = {
        "software": f"napari-esure {__version__}",
        "source": result.name,
        "job": job,
        "options": " ".join(as_options(settings)),
        **facts,
    }
    return replace(result, extras={**result.extras, "record": json.dumps(record)})
