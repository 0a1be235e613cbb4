"""Runs work in a background thread, and shows how it is going."""

import atexit
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from napari.qt.threading import create_worker
from napari.utils.notifications import show_error, show_warning
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QProgressBar, QVBoxLayout, QWidget

from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress
from napari_esure.plugin.controls import Text, laid_out
from napari_esure.plugin.labels import reword_for_napari

SCALE = 1000  # steps of a progress bar, which counts in whole numbers
# All widgets take turns in one thread: MPS allows no more, nor does CUDA while it captures a graph.
_COMPUTER = ThreadPoolExecutor(1)


@dataclass(frozen=True)
class Failure:
    text: str


def advice(error: Exception) -> str:
    if isinstance(error, InputError | FloatingPointError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or "memory" in str(error).lower():
        return "There is not enough memory. Close other programs, or choose the device 'cpu' under Advanced."
    return f"The work failed ({type(error).__name__}: {error}). Try again, or choose the device 'cpu' under Advanced."


def _guarded(work: Generator[Any, None, Any], stop: threading.Event) -> Iterator[Any]:
    """Errors travel as events, because napari's worker swallows RuntimeError."""
    shown = 0.0
    atexit.register(work.close)  # napari drops a worker when it closes, which would leave an unfinished file
    try:
        while (event := _COMPUTER.submit(next, work, None).result()) is not None:
            if stop.is_set():
                return
            if not isinstance(event, Progress) or time.monotonic() - shown > 0.1:
                shown = time.monotonic()
                yield event
    except Exception as error:
        yield Failure(advice(error))
    finally:
        atexit.unregister(work.close)
        work.close()


class Runner(QWidget):
    """`produced` carries whatever the work yields, other than progress and notices.

    Progress is not shown in napari's activity dock. Each turn of its spinner repaints the window, which under software
    OpenGL takes the processor from the work.
    """

    produced = Signal(object)
    changed = Signal()

    def __init__(self, widget_name: str) -> None:
        super().__init__()
        self._widget_name = widget_name
        self.bar, self.status = QProgressBar(), Text()
        self.bar.setRange(0, SCALE)
        self.bar.hide()
        laid_out(self, QVBoxLayout(), self.bar, self.status)
        self._worker: Any = None
        self._warnings: list[str] = []
        self._stop = threading.Event()
        self._stage = ""
        self._stage_began = 0.0

    @property
    def busy(self) -> bool:
        return self._worker is not None

    def start(self, work: Generator[Any, None, Any]) -> None:
        if self.busy:
            return
        self._stop = threading.Event()
        self._stage = ""
        self._worker = create_worker(_guarded, work, self._stop, _start_thread=False)
        self._worker.yielded.connect(self._on_event)
        self._worker.finished.connect(self._on_finished)
        self.status.setText("")
        self._warnings = []
        self._show(Progress("Starting", 0))
        self.bar.show()
        self._worker.start()
        self.changed.emit()

    def stop(self) -> None:
        if self.busy:
            self._stop.set()
            self.status.setText("Stopped.")

    def keep_only_warnings(self) -> None:
        self.status.setText("\n".join(self._warnings))

    def fail(self, text: str) -> None:
        text = reword_for_napari(text, self._widget_name)
        self.status.setText(text)
        show_error(text)

    def _on_event(self, event: Any) -> None:
        if self._stop.is_set():
            return
        if isinstance(event, Progress):
            self._show(event)
        elif isinstance(event, Notice):
            text = reword_for_napari(event.text, self._widget_name)
            self.status.setText("\n".join([*self.status.text().splitlines()[-3:], text]))
            if event.warning:
                self._warnings.append(text)
                show_warning(text)
        elif isinstance(event, Failure):
            self.fail(event.text)
        else:
            self.produced.emit(event)

    def _show(self, event: Progress) -> None:
        if event.stage != self._stage:
            self._stage, self._stage_began = event.stage, time.monotonic()
        spent = time.monotonic() - self._stage_began
        left = f", {spent / event.fraction - spent:.0f} s left" if spent > 1 and event.fraction > 0.03 else ""
        self.bar.setValue(int(event.fraction * SCALE))
        self.bar.setFormat(f"{event.stage}{left}")

    def _on_finished(self) -> None:
        self._worker = None
        self.bar.hide()
        self.changed.emit()
