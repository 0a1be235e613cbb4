"""Find the record of how an image was made, in the header of a file that this package wrote."""

import json
from dataclasses import replace
from typing import Any

from napari_esure.data.stack import Stack

RECORD_START = '{"software": "napari-esure '  # `results/record.py` begins each record so


def with_stated_record(stack: Stack, text: object) -> Stack:
    """Return a stack with the record that a text field of its file holds. Of several, the last is the file's own."""
    records = [line for line in str(text).splitlines() if line.startswith(RECORD_START)]
    if not records:
        return stack
    return replace(stack, extras={**stack.extras, "stated_record": records[-1]})


def read_record(stack: Stack) -> dict[str, Any]:
    """Return the record of a result, be it in memory or opened from a file. It is empty for any other image."""
    text = stack.extras.get("record") or stack.extras.get("stated_record", "")
    try:
        return dict(json.loads(text)) if text.startswith(RECORD_START) else {}
    except ValueError:  # another program has cut or edited the text
        return {}
