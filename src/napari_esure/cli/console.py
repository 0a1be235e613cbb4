"""Progress, notices and errors on stderr; results on stdout."""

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
BAR_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
_said: set[str] = set()


def say(text: str) -> None:
    if text not in _said:
        _said.add(text)
        tqdm.write(text, file=sys.stderr)  # above the progress bar, if one is shown


def show(work: Task[T]) -> T:
    """Run work, and print its notices. A terminal gets a progress bar too, which a log file is spared."""
    stage = ""
    with tqdm(
        total=1,
        bar_format=BAR_LAYOUT,
        leave=False,
        miniters=0,
        smoothing=0,  # the time that is left follows from the stage's mean speed
        dynamic_ncols=True,
        disable=not sys.stderr.isatty(),
    ) as bar:

        def listen(event: Event) -> None:
            nonlocal stage
            if isinstance(event, Notice):
                say(f"Warning: {event.text}" if event.warning else event.text)
            elif isinstance(event, Progress):
                if event.stage != stage:
                    stage = event.stage
                    bar.set_description_str(stage, refresh=False)
                    bar.reset()
                bar.update(min(event.fraction, 1) - bar.n)

        return run_task(work, listen)


def answer(as_json: bool, fields: dict[str, Any], text: str) -> None:
    print(json.dumps(fields, default=float) if as_json else text)


class _Stderr:
    """A stream for the log, which writes above the progress bar if one is shown."""

    def write(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr, end="")


@contextmanager
def debug_log() -> Iterator[None]:
    """Show the package's log, with the decisions of the analysis."""
    logger = logging.getLogger("napari_esure")
    handler = logging.StreamHandler(_Stderr())
    handler.setFormatter(logging.Formatter("%(module)s: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def short_errors() -> Iterator[None]:
    _said.clear()
    try:
        yield
    except (InputError, FloatingPointError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(130) from None
