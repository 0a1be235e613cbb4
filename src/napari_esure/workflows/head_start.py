"""Start the first helper process of a batch while the script itself is still importing torch.

The two imports then overlap, which saves a tenth of the time of a folder of some dozens of small files. Whether the
inputs are such a batch can only be guessed so early. A wrong guess costs a second of a core that is idle meanwhile.
This file must not import torch.
"""

import itertools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from napari_esure.workflows.helpers import start_ahead

MIN_FILES_FOR_HELPERS = 32  # fewer tiny files would be finished before a helper has started


def give_head_start(inputs: Sequence[Path]) -> AbstractContextManager[None]:
    """Return a context in which a helper is waiting, if these files and folders look as if they could use one."""
    if not (_has_many_files(inputs) and _has_second_core()):
        return nullcontext()
    return start_ahead("napari_esure.workflows.small_files")


def _has_many_files(inputs: Sequence[Path]) -> bool:
    files = itertools.chain.from_iterable(path.glob("*") if path.is_dir() else [path] for path in inputs)
    try:
        first_files = list(itertools.islice(files, MIN_FILES_FOR_HELPERS))
    except OSError:  # the run itself says what is wrong with an input
        return False
    return len(first_files) == MIN_FILES_FOR_HELPERS


def _has_second_core() -> bool:
    if os.environ.get("OMP_NUM_THREADS") == "1":  # by which users and schedulers confine torch to one core
        return False
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return core_count != 1
