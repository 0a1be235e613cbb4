"""What is asked of every reader."""

import gc
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import napari_esure as ne
from napari_esure.io.handles import MAX_OPEN_FILES


def values(*shape, dtype="u2"):
    return np.random.default_rng(0).integers(1, 250 if np.dtype(dtype).itemsize == 1 else 30000, shape).astype(dtype)


def pixels(stack):
    return stack.read((slice(None),) * len(stack.shape))


def with_record(stack, record):
    return replace(stack, extras={**stack.extras, "record": record})


def assert_holds(stack, axes, expected):
    """The whole, and a strided part."""
    assert (stack.axes, stack.dtype) == (axes, expected.dtype)
    np.testing.assert_array_equal(pixels(stack), expected, strict=True)
    key = (-1, *[slice(1, None, 2)] * (expected.ndim - 1))
    np.testing.assert_array_equal(stack.read(key), expected[key], strict=True)


def assert_cuts_are_refused(path, cause="cut short", shortest=1):
    """At any length, the file is read as it was or refused when it is opened."""
    whole, stack = path.read_bytes(), ne.open_stack(path)
    expected, messages = pixels(stack), []
    for length in {*np.linspace(shortest, len(whole) - 1, 97, dtype=int), *range(shortest, 40, 3)}:
        (cut := path.with_stem(f"cut{length}")).write_bytes(whole[:length])
        try:
            found = ne.open_stack(cut)
        except ne.InputError as error:
            messages.append(str(error).replace(str(cut), "It"))
            continue
        assert (found.axes, found.scale, found.channels) == (stack.axes, stack.scale, stack.channels)
        np.testing.assert_array_equal(pixels(found), expected)
    assert len(messages) > 50
    assert [message for message in messages if cause not in message] == []


def open_files(folder):
    process = psutil.Process()
    mapped = process.memory_maps() if sys.platform == "linux" else []
    return {file.path for file in [*process.open_files(), *mapped] if Path(file.path).is_relative_to(folder.resolve())}


def assert_few_stay_open(path):
    """Of a folder of copies; and none once the stack is dropped, without the help of the cycle collector."""
    (folder := path.with_name("series")).mkdir()
    for number in range(3 * MAX_OPEN_FILES):
        (folder / f"t{number}{path.suffix}").write_bytes(path.read_bytes())
    gc.disable()
    try:
        stack = ne.open_stack(folder)
        np.testing.assert_array_equal(pixels(stack)[-1], pixels(ne.open_stack(path)))
        assert len(open_files(folder)) <= MAX_OPEN_FILES
        del stack
        assert not open_files(folder)
    finally:
        gc.enable()


def assert_any_name_serves(path):
    expected = pixels(ne.open_stack(path))
    for stem in ["Bild [ü] (1) 100%", *([os.fsdecode(b"caf\xe9")] if sys.platform == "linux" else [])]:
        path = path.rename(path.with_stem(stem))
        np.testing.assert_array_equal(pixels(ne.open_stack(path)), expected)


def assert_refused(path, cause, **options):
    with pytest.raises(ne.InputError) as caught:
        ne.open_stack(path, **options)
    assert cause in str(caught.value).replace(str(path.parent), "")  # the folder is named after the test
