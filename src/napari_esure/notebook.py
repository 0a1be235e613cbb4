"""What people at a prompt expect of the library: a progress bar, and their kind of array back."""

from typing import Any

import numpy as np
from tqdm import tqdm

from napari_esure.data.stack import Stack
from napari_esure.events import Event, Progress, T, Task, map_steps, run_task

QUIET_SECONDS = 2  # work that is done sooner shows no bar


def run(work: Task[T], *, progress: bool) -> T:
    """Run work to its end for a Python caller, and return its result. With `progress`, long work shows a bar."""
    return run_task(_with_bar(work, progress))


def _with_bar(work: Task[T], progress: bool) -> Task[T]:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=1, bar_format=layout, delay=QUIET_SECONDS, leave=False, miniters=0, disable=not progress) as bar:

        def advance(work: Task[T]) -> Event:
            if isinstance(event := next(work), Progress):
                bar.set_description_str(event.stage, refresh=False)
                bar.update(min(event.fraction, 1) - bar.n)
            return event

        return (yield from map_steps(work, advance))


def wrap_like(image: Any, stack: Stack, result: Stack) -> Any:
    """The result's values. An xarray gets its coordinates back, less those of an axis that the work has used up."""
    values = np.asarray(result.data)
    if not hasattr(image, "coords"):
        return values
    names, remaining, kept = [*image.dims], [*zip(result.axes, result.shape, strict=True)], []
    if len(names) > len(stack.axes):
        del names[stack.extras["parts_axis"]]
    for name, axis, size in zip(names, stack.axes, stack.shape, strict=True):
        if remaining[:1] == [(axis, size)]:
            kept.append(name)
            del remaining[0]
    labelled = image.isel({name: 0 for name in image.dims if name not in kept}, drop=True).copy(data=values)
    labelled.encoding = {}  # or saving it would round to the input's type
    return labelled
