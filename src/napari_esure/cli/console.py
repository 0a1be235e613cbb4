"""Progress, notices and errors on stderr; results on stdout."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import typer
from rich import progress
from rich.console import Console

from napari_esure.errors import InputError
from napari_esure.events import Event, Notice, Progress, Work, finish

T = TypeVar("T")
_said: set[str] = set()


def say(text: str) -> None:
    if text not in _said:
        _said.add(text)
        print(text, file=sys.stderr)


def show(work: Work[T]) -> T:
    """Run work under a progress bar."""
    console = Console(stderr=True)
    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TaskProgressColumn()
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=1)

        def listen(event: Event) -> None:
            if isinstance(event, Notice):
                say(f"Warning: {event.text}" if event.warning else event.text)
            elif isinstance(event, Progress):
                if event.stage != bar.tasks[0].description:
                    bar.reset(task, description=event.stage)
                bar.update(task, completed=event.fraction)

        return finish(work, listen)


def answer(as_json: bool, fields: dict[str, Any], text: str) -> None:
    print(json.dumps(fields, default=float) if as_json else text)


class _Stderr:
    """The stream is looked up at each write, because the progress bar replaces it while it is shown."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)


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
