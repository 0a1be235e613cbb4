"""Tasks, and the events by which they report as they go.

All long work is written as a *task*: a generator that yields events and finally returns its result. The library, the
command line and the napari widgets run the same tasks, and each shows the events in its own way. Closing the generator
cancels the work.
"""

import warnings
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from napari_esure.errors import DenoisingWarning
from napari_esure.wording import errors_in_python_words, name_for_python, reword

WARNING_STACK_LEVEL = 4  # frames; so that a warning is not attributed to `emit_warning`, `run_task` or its caller


@dataclass(frozen=True)
class Progress:
    """How far the work has come.

    Attributes
    ----------
    stage : str
        What is being done, in words for the user.
    fraction : float
        How much of that stage is done, from 0 to 1.
    """

    stage: str
    fraction: float


@dataclass(frozen=True)
class CurvePoint:
    """A point on the training curve. The errors are on held-out pixels, in the data's units.

    Attributes
    ----------
    step : int
        The number of training steps so far.
    seconds : float
        The training time so far.
    loss : float
        The self-supervised loss on the validation pixels.
    estimated_rmse : float or None
        The root-mean-square error as it is estimated without a clean image, if it can be.
    true_rmse : float or None
        The root-mean-square error against a clean reference, if one was given.
    """

    step: int
    seconds: float
    loss: float
    estimated_rmse: float | None
    true_rmse: float | None = None


@dataclass(frozen=True)
class Notice:
    """A message for the user.

    Attributes
    ----------
    text : str
        The message. It spells any option as the command line does, and `wording.reword` adapts that.
    warning : bool
        Whether the result needs a second look.
    """

    text: str
    warning: bool = False


T = TypeVar("T")
Event: TypeAlias = Progress | CurvePoint | Notice
Task: TypeAlias = Generator[Event, None, T]  # it yields events, and returns a T


def emit_warning(event: Event) -> None:
    """Issue a notice that is a warning as a `DenoisingWarning`. All other events are ignored."""
    if isinstance(event, Notice) and event.warning:
        warnings.warn(reword(event.text, name_for_python), DenoisingWarning, stacklevel=WARNING_STACK_LEVEL)


def run_task(task: Task[T], listener: Callable[[Event], object] = emit_warning) -> T:
    """Run a task to its end, passing each event to `listener`, and return its result.

    A caller without a listener is taken to be a Python program. Its warnings and errors then name keyword arguments,
    and not command-line options.
    """
    wording = errors_in_python_words() if listener is emit_warning else nullcontext()
    try:
        with wording:
            while True:
                listener(next(task))
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        task.close()


def map_steps(task: Task[T], advance: Callable[[Task[T]], Event]) -> Task[T]:
    """Wrap a task, so that each of its steps is taken by ``advance(task)`` in place of ``next(task)``.

    So `advance` can watch or change each event, for instance to rescale the progress of a part of a larger job.
    """
    with closing(task):
        while True:
            try:
                yield advance(task)
            except StopIteration as end:
                return end.value


def hold_back_notices(task: Task[T], notices: list[Notice]) -> Task[T]:
    """Wrap a task, so that its notices are appended to a list, and not passed on."""

    def advance(task: Task[T]) -> Event:
        event = next(task)
        while isinstance(event, Notice):
            notices.append(event)
            event = next(task)
        return event

    return map_steps(task, advance)


def record_warnings(task: Task[T], texts: list[str]) -> Task[T]:
    """Wrap a task, so that the text of each warning that it yields is also appended to `texts`."""

    def advance(task: Task[T]) -> Event:
        event = next(task)
        if isinstance(event, Notice) and event.warning:
            texts.append(event.text)
        return event

    return map_steps(task, advance)
