"""Running a widget's task in the background, with a progress bar and a status text.

A task is a generator that does long work, and yields events such as `Progress` and `Notice` between its steps. napari's
worker takes the events from it and sends them to the GUI thread. The task can be stopped after any event.
"""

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
from napari_esure.plugin.controls import Text, lay_out
from napari_esure.plugin.labels import reword_for_napari

PROGRESS_BAR_STEPS = 1000  # Qt's bar counts in whole steps; this is more than the bar has pixels, so it is smooth
MIN_PROGRESS_INTERVAL = 0.1  # seconds; progress that comes sooner is dropped, since each event repaints the bar
EARLIER_STATUS_LINES = 3  # lines of the status text that stay above a new notice, so that the text remains short
MAX_SHOWN_WARNINGS = 10  # of one task; each of thousands of channels may have one, and each pop-up stalls the window

# The time that is left is extrapolated from the time spent, and is shown only once there is enough to go on.
MIN_SECONDS_FOR_TIME_LEFT = 1  # spent in the present stage
MIN_FRACTION_FOR_TIME_LEFT = 0.03  # of the present stage

# The steps of all widgets' tasks take turns in this one thread. Apple's GPU backend, MPS, must not be used from several
# threads at once, and nor must CUDA while it records a training step as a graph.
_WORKER_THREAD = ThreadPoolExecutor(max_workers=1)


@dataclass(frozen=True)
class Failure:
    """The event that says that a task has ended with an error. `text` is the message for the user."""

    text: str


class Runner(QWidget):
    """A progress bar and a status text, which run one task at a time.

    Progress is not shown in napari's activity dock. Each turn of its spinner repaints the window, which under software
    OpenGL takes the processor from the work.

    Parameters
    ----------
    widget_name : str
        The widget that holds the runner. Messages name options by the labels of that widget's controls.
    """

    produced = Signal(object)  # carries each event that is not progress, a notice or a failure
    changed = Signal()  # a task has begun or ended

    def __init__(self, widget_name: str) -> None:
        super().__init__()
        self._widget_name = widget_name
        self.bar = QProgressBar()
        self.bar.setRange(0, PROGRESS_BAR_STEPS)
        self.bar.hide()
        self.status = Text()
        lay_out(self, QVBoxLayout(), self.bar, self.status)
        self._worker: Any = None
        self._warnings: list[str] = []
        self._stop = threading.Event()
        self._stage = ""
        self._stage_began = 0.0

    @property
    def busy(self) -> bool:
        """Whether a task is running."""
        return self._worker is not None

    def start(self, task: Generator[Any, None, Any]) -> None:
        """Start a task in the background, unless one is running already."""
        if self.busy:
            return
        self._stop = threading.Event()
        self._stage = ""
        self._worker = create_worker(_relay_events, task, self._stop, _start_thread=False)
        self._worker.yielded.connect(self._on_event)
        self._worker.finished.connect(self._on_finished)
        self.status.setText("")
        self._warnings = []
        self._show_progress(Progress("Starting", 0))
        self.bar.show()
        self._worker.start()
        self.changed.emit()

    def stop(self) -> None:
        """Have the task end after its present step. Its remaining events are dropped."""
        if self.busy:
            self._stop.set()
            self.status.setText("Stopped.")

    def keep_only_warnings(self) -> None:
        """Replace the status text by the warnings of the latest task. If there are many, the rest are only counted."""
        lines = self._warnings[:MAX_SHOWN_WARNINGS]
        if len(self._warnings) > MAX_SHOWN_WARNINGS:
            lines.append(f"These are the first of {len(self._warnings)} warnings. The command line prints them all.")
        self.status.show_warning("\n".join(lines))

    def show_failure(self, text: str) -> None:
        """Show an error message, in the status text and as one of napari's notifications."""
        text = reword_for_napari(text, self._widget_name)
        self.status.show_warning(text)
        show_error(text)

    def _on_event(self, event: Any) -> None:
        if self._stop.is_set():
            return
        if isinstance(event, Progress):
            self._show_progress(event)
        elif isinstance(event, Notice):
            self._show_notice(event)
        elif isinstance(event, Failure):
            self.show_failure(event.text)
        else:
            self.produced.emit(event)

    def _show_notice(self, notice: Notice) -> None:
        text = reword_for_napari(notice.text, self._widget_name)
        earlier_lines = self.status.text().splitlines()[-EARLIER_STATUS_LINES:]
        self.status.setText("\n".join([*earlier_lines, text]))
        if notice.warning:
            self._warnings.append(text)
            if len(self._warnings) <= MAX_SHOWN_WARNINGS:
                show_warning(text)

    def _show_progress(self, progress: Progress) -> None:
        if progress.stage != self._stage:
            self._stage = progress.stage
            self._stage_began = time.monotonic()
        seconds_spent = time.monotonic() - self._stage_began
        text = progress.stage
        if seconds_spent > MIN_SECONDS_FOR_TIME_LEFT and progress.fraction > MIN_FRACTION_FOR_TIME_LEFT:
            seconds_left = seconds_spent / progress.fraction - seconds_spent
            text += f", {seconds_left:.0f} s left"
        self.bar.setValue(int(progress.fraction * PROGRESS_BAR_STEPS))
        self.bar.setFormat(text)

    def _on_finished(self) -> None:
        self._worker = None
        self.bar.hide()
        self.changed.emit()


def _relay_events(task: Generator[Any, None, Any], stop: threading.Event) -> Iterator[Any]:
    """Run a task step by step in the shared worker thread, and yield its events until it ends or `stop` is set.

    An error becomes a `Failure` event, because napari's worker swallows a RuntimeError.
    """
    last_sent = 0.0
    # napari abandons its workers when it exits. Closing the task then lets it remove any half-written file.
    atexit.register(task.close)
    try:
        while True:
            event = _WORKER_THREAD.submit(next, task, None).result()
            if event is None or stop.is_set():
                return
            if not isinstance(event, Progress) or time.monotonic() - last_sent > MIN_PROGRESS_INTERVAL:
                last_sent = time.monotonic()
                yield event
    except Exception as error:
        yield Failure(_explain_error(error))
    finally:
        atexit.unregister(task.close)
        task.close()


def _explain_error(error: Exception) -> str:
    """Return a message for the user, with advice if the error's own text gives none."""
    if isinstance(error, InputError | FloatingPointError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or "memory" in str(error).lower():
        return "There is not enough memory. Close other programs, or choose the device 'cpu' under Advanced."
    return f"The work failed ({type(error).__name__}: {error}). Try again, or choose the device 'cpu' under Advanced."
