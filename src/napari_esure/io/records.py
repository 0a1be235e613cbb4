"""Find the record of how an image was made, in the header of a file that this package wrote."""

import json
from dataclasses import replace
from typing import Any

from napari_esure.data.stack import Stack

RECORD_START = '{"software": "napari-esure '  # `results/record.py` begins each record so


def with_stated_record(stack: Stack, text: object) -> Stack:
    """Return a stack with the record that a text field of its file holds. Of several, the last is the file's own."""
    _, start, rest = str(text).rpartition(RECORD_START)
    if not start:
        return stack
    return replace(stack, extras={**stack.extras, "stated_record": start + rest})


def read_record(stack: Stack) -> dict[str, Any]:
    """Return the record of a result, be it in memory or opened from a file. It is empty for any other image."""
    text = stack.extras.get("record") or stack.extras.get("stated_record", "")
    if not text.startswith(RECORD_START):
        return {}
    try:
        record, _ = json.JSONDecoder().raw_decode(text)  # which ignores any text that follows the record
    except ValueError:  # the text has been cut or edited
        return {}
    return dict(record)
