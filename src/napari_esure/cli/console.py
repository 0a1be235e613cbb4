"""Print for the command line: results go to stdout, and progress, notices and errors go to stderr.

Long work comes as a task, which is a generator of events such as progress and notices, and returns its result.
"""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import typer
from tqdm import tqdm

from napari_esure.errors import InputError
from napari_esure.events import Event, Notice, Progress, Task, run_task

T = TypeVar("T")

BAR_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"  # tqdm's default would add a count and a rate
ERROR_STATUS = 2  # the exit status for bad input or a failed run, which Typer also gives for a wrong option
INTERRUPTED_STATUS = 130  # the exit status by which shells report Ctrl-C: 128 plus the number of SIGINT

_printed_messages: set[str] = set()  # the messages that this command has printed


def print_once(text: str) -> None:
    """Print a message to stderr, unless this command has printed it already, as for another file of a folder."""
    if text not in _printed_messages:
        _printed_messages.add(text)
        tqdm.write(text, file=sys.stderr)  # above the progress bar, if one is shown


def show_task(task: Task[T]) -> T:
    """Run a task, print its notices, and return its result. A progress bar is shown only in a terminal."""
    stage = ""
    with tqdm(
        total=1,
        bar_format=BAR_LAYOUT,
        leave=False,
        miniters=0,  # progress comes in fractions, and any of them may redraw the bar
        smoothing=0,  # the time that is left follows from the stage's mean speed
        dynamic_ncols=True,
        disable=not sys.stderr.isatty(),
    ) as bar:

        def show_event(event: Event) -> None:
            nonlocal stage
            if isinstance(event, Notice):
                print_once(f"Warning: {event.text}" if event.warning else event.text)
            elif isinstance(event, Progress):
                if event.stage != stage:
                    stage = event.stage
                    bar.set_description_str(stage, refresh=False)
                    bar.reset()
                bar.update(min(event.fraction, 1) - bar.n)

        return run_task(task, show_event)


def print_result(fields: dict[str, Any], text: str, *, as_json: bool) -> None:
    """Print a command's result to stdout: `fields` as one JSON object for programs, or else `text` for people."""
    print(json.dumps(fields, default=float) if as_json else text)


class _LogStream:
    """A stream for the log, which writes above the progress bar if one is shown."""

    def write(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr, end="")


@contextmanager
def show_debug_log() -> Iterator[None]:
    """Print the package's log within this context. It explains each decision of the noise analysis."""
    logger = logging.getLogger("napari_esure")
    handler = logging.StreamHandler(_LogStream())
    handler.setFormatter(logging.Formatter("%(module)s: %(message)s"))
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Enclose one command, and turn its expected errors and Ctrl-C into a line of text and an exit status."""
    _printed_messages.clear()
    try:
        yield
    except (InputError, FloatingPointError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(ERROR_STATUS) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED_STATUS) from None
