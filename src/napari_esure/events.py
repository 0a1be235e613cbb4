"""What long work reports as it goes. The command line and the widgets consume the same events."""

import warnings
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from napari_esure.errors import DenoisingWarning
from napari_esure.wording import errors_in_python_words, name_for_python, reword


@dataclass(frozen=True)
class Progress:
    stage: str
    fraction: float


@dataclass(frozen=True)
class CurvePoint:
    """A point on the training curve. The errors are RMSEs on held-out pixels, in the data's units."""

    step: int
    seconds: float
    loss: float
    estimated_rmse: float | None
    true_rmse: float | None = None


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False


T = TypeVar("T")
Event: TypeAlias = Progress | CurvePoint | Notice
Task: TypeAlias = Generator[Event, None, T]


def warn(event: Event) -> None:
    if isinstance(event, Notice) and event.warning:
        warnings.warn(reword(event.text, name_for_python), DenoisingWarning, stacklevel=4)


def run_task(work: Task[T], listener: Callable[[Event], object] = warn) -> T:
    """Run work to its end and return its result.

    With no listener of its own the caller is a Python program, whose warnings and errors name keyword arguments.
    """
    wording = errors_in_python_words() if listener is warn else nullcontext()
    try:
        with wording:
            while True:
                listener(next(work))
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        work.close()


def map_steps(work: Task[T], advance: Callable[[Task[T]], Event]) -> Task[T]:
    """The same work, with each of its steps taken by `advance` in place of `next`."""
    with closing(work):
        while True:
            try:
                yield advance(work)
            except StopIteration as end:
                return end.value
