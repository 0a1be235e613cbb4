"""Put off the moment at which a file takes its name, so that what belongs to it can be recorded first."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from napari_esure.io.guard import Output


@dataclass(frozen=True, kw_only=True)
class _HeldOutput(Output):
    """An output that stays under its `temporary` name when it has been written."""

    temporary: Path

    @contextlib.contextmanager
    def write_atomically(self) -> Iterator[Path]:
        yield self.temporary


@contextlib.contextmanager
def hold_back(output: Output) -> Iterator[Output]:
    """Yield an output to write in place of this one. It is named when the ``with`` block ends without an error."""
    with output.write_atomically() as temporary:
        yield _HeldOutput(output.path, output.overwrite, temporary=temporary)
