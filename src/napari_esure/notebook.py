"""What users of the library expect in a notebook or at a prompt: a progress bar, and their kind of array back.

The work itself is a *task*, a generator of progress events (see `events.py`).
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from napari_esure.data.stack import Stack
from napari_esure.events import Event, Progress, T, Task, map_steps, run_task

QUIET_SECONDS = 2  # work that is done sooner shows no bar


def run_with_bar(task: Task[T], *, progress: bool) -> T:
    """Run a task for a Python caller, and return its result. With `progress`, a long task shows a bar."""
    return run_task(_with_bar(task, progress))


def _with_bar(task: Task[T], progress: bool) -> Task[T]:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=1, bar_format=layout, delay=QUIET_SECONDS, leave=False, miniters=0, disable=not progress) as bar:

        def advance(task: Task[T]) -> Event:
            """Take one step of the task, and move the bar to the fraction that is done."""
            event = next(task)
            if isinstance(event, Progress):
                bar.set_description_str(event.stage, refresh=False)
                bar.update(min(event.fraction, 1) - bar.n)
            return event

        return (yield from map_steps(task, advance))


def wrap_like(image: Any, stack: Stack, result: Stack) -> Any:
    """Return the values of a result as a NumPy array, or as an xarray if the user's image was one.

    Parameters
    ----------
    image : object
        What the user passed. An xarray lends its coordinates to the result.
    stack : Stack
        The same image, as an array with named axes.
    result : Stack
        What was computed. It may lack an axis of `stack`, such as one of repeated exposures that were merged.
    """
    values = np.asarray(result.data)
    if not hasattr(image, "coords"):
        return values
    kept = _list_kept_dimensions(image.dims, stack, result)
    template = image.isel({name: 0 for name in image.dims if name not in kept}, drop=True)
    labelled = template.copy(data=values)
    labelled.encoding = {}  # xarray's note of the input's stored type, to which saving would round the result
    return labelled


def _list_kept_dimensions(dimensions: Sequence[Hashable], stack: Stack, result: Stack) -> list[Hashable]:
    """Return the names of those dimensions of an xarray that the result still has."""
    names = list(dimensions)
    if len(names) > len(stack.axes):  # an axis of real and imaginary parts became complex values
        del names[stack.extras["parts_axis"]]
    # The result's axes are the stack's, in the same order, with some left out. So they are matched from left to right.
    unmatched = list(zip(result.axes, result.shape, strict=True))
    kept = []
    for name, axis, size in zip(names, stack.axes, stack.shape, strict=True):
        if unmatched and unmatched[0] == (axis, size):
            kept.append(name)
            del unmatched[0]
    return kept
