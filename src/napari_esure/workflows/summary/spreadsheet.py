"""Write the table of a batch as summary.csv."""

import math
from collections.abc import Sequence

from napari_esure.io.guard import Output
from napari_esure.io.tables import write_table
from napari_esure.workflows.summary.table import Row

COLUMNS = (
    "file",
    "result",
    "channel",
    "flags",
    "reasons",
    "noise",
    "error",
    "error_low",
    "error_high",
    "spots_reliable_above",
    "transients_reliable_above",
    "saturated_fraction",
    "brightness",
    "contrast",
    "corrections",
    "warnings",
)
SIGNIFICANT_DIGITS = 5  # more than any of the figures has; further digits would only make the table hard to read


def write_spreadsheet(output: Output, rows: Sequence[Row]) -> None:
    """Write a line for each row. A figure that was not measured leaves its cell empty."""
    lines = ([_round(cells.get(column)) for column in COLUMNS] for cells in map(_name_cells, rows))
    write_table(output, COLUMNS, lines)


def _name_cells(row: Row) -> dict[str, object]:
    cells: dict[str, object] = {
        "file": row.name,
        "result": row.record.result,
        "channel": row.channel_name,
        "flags": "; ".join(row.concerns),
        "reasons": " ".join(row.reasons),
        "warnings": " ".join(row.warnings),
    }
    channel = row.channel
    if channel is None:
        return cells
    cells |= {
        "noise": channel["noise"],
        "saturated_fraction": channel["saturated"],
        "brightness": channel["brightness"],
        "contrast": channel["contrast"],
        "corrections": "; ".join(channel["corrections"]),
    }
    for kind, amplitude in channel["reliable_above"].items():
        cells[f"{kind}_reliable_above"] = math.inf if amplitude is None else amplitude  # none was bright enough
    error = channel["error"]
    if error is not None:
        cells |= {"error": error["value"], "error_low": error["low"], "error_high": error["high"]}
    return cells


def _round(cell: object) -> object:
    return float(f"{cell:.{SIGNIFICANT_DIGITS}g}") if isinstance(cell, float) else cell
