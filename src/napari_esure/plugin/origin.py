"""The line under a choice of layer that says how the layer was made, if it is a result that was opened from a file."""

from typing import Any

from napari.qt.threading import create_worker

from napari_esure.errors import InputError
from napari_esure.io.records import read_record
from napari_esure.plugin.controls import LayerChoice, Text
from napari_esure.plugin.snapshot import Snapshot


class OriginText(Text):
    """A text that names the source of the chosen result, and its strength. It is hidden for any other layer."""

    def __init__(self, choice: LayerChoice) -> None:
        super().__init__()
        self._choice = choice
        choice.currentIndexChanged.connect(self._start_reading)

    def _start_reading(self) -> None:
        """Read the record in the background, since the file must be opened again if another reader made the layer."""
        self.setText("")
        if self._choice.layer is None:
            return
        snapshot = Snapshot.from_layer(self._choice.layer)
        if snapshot.file is not None:
            create_worker(_read_origin, snapshot, _connect={"returned": self._on_read})

    def _on_read(self, answer: tuple[Snapshot, str]) -> None:
        snapshot, text = answer
        layer = self._choice.layer
        is_still_chosen = layer is not None and Snapshot.from_layer(layer).file == snapshot.file
        if is_still_chosen:
            self.setText(text)


def describe_record(record: dict[str, Any]) -> str:
    """Return a sentence about a result, or nothing if its record is empty or has been spoilt.

    Examples
    --------
    >>> describe_record({"source": "raw", "job": "denoised", "strength": 0.7})
    'A result of “raw”, denoised at a strength of 70%.'
    """
    if "source" not in record or "job" not in record:
        return ""
    text = f"A result of “{record['source']}”, {record['job']}"
    strength = record.get("strength")
    if isinstance(strength, int | float):
        text += f" at a strength of {strength:.0%}"
    return f"{text}."


def _read_origin(snapshot: Snapshot) -> tuple[Snapshot, str]:
    try:
        record = read_record(snapshot.to_stack())
    except (InputError, OSError):  # that is reported when the user starts work on the layer
        record = {}
    return snapshot, describe_record(record)
