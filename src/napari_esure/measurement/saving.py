"""Writing a table of measurements as a CSV file, a part at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from napari_esure.errors import InputError
from napari_esure.events import Progress, Task
from napari_esure.io.guard import Guard, Output
from napari_esure.io.tables import open_table
from napari_esure.measurement.table import Table

ROWS_PER_STEP = 20_000  # of a table that is saved from memory; they take some hundredths of a second


def claim_csv(guard: Guard, path: Path) -> Output:
    """Reserve the name of a table, and refuse one that promises another format."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"The table is written as CSV, so give a name that ends in .csv, and not {path.name}.")
    return guard.claim(path)


@contextmanager
def open_csv(output: Output) -> Iterator[Callable[[Table], None]]:
    """Yield a function that appends rows to the file. The first rows bring the header."""
    with open_table(output) as writer:

        def append(part: Table) -> None:
            if writer.is_empty:
                writer.add_row(part)
            writer.add_columns(part.values())

        yield append


def save_csv(output: Output, table: Table) -> Task[None]:
    """Write a table that is in memory."""
    row_count = len(table["label"])
    with open_csv(output) as append:
        for start in range(0, row_count, ROWS_PER_STEP):
            yield Progress("Saving", start / row_count)
            append({name: column[start : start + ROWS_PER_STEP] for name, column in table.items()})
