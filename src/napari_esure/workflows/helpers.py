"""Call a function in helper processes, for work that Python's lock would confine to one core in threads.

A helper takes seconds to start, since it has to import torch. So a caller that finds no helper free does the work
itself, and does so too if its helper is lost.

A helper is a new interpreter, which runs this file and exchanges pickles with its parent through its standard streams.
It stops when its input closes, so it never outlives the parent. `multiprocessing` does not serve here: spawning would
run the user's script again, and forking would share the positions of open files.
"""

import gc
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Generic, TypeAlias, TypeVar

from napari_esure.garbage import no_garbage_collection
from napari_esure.memory import reuse_freed_memory

Argument = TypeVar("Argument")
Result = TypeVar("Result")
_Process: TypeAlias = "subprocess.Popen[bytes]"

# Waiting for a helper that was started ahead, and its own waiting, in seconds.
MAX_WAIT_FOR_HELPER = 0.3  # it is about to be ready, and would otherwise miss the first call
MAX_WAIT_FOR_FUNCTION = 60  # after this it is evidently not needed, and ends

# What reading or writing raises once a helper has ended. A stream that has been closed gives the ValueError.
_LOST_HELPER_ERRORS = (EOFError, OSError, ValueError, pickle.UnpicklingError)

_started_ahead: list[_Process] = []  # helpers that wait for `Helpers` to take them


@contextmanager
def start_ahead(module: str) -> Iterator[None]:
    """Start a helper that imports a module, and leave it for any `Helpers` that is made within the block."""
    with suppress(OSError):  # the system allows no more processes
        _started_ahead.append(_start_helper(module))
    try:
        yield
    finally:
        while _started_ahead:
            with _started_ahead.pop() as unused:
                unused.kill()


class HelperLostError(Exception):
    """A helper has ended without replying, for example because the system killed it for lack of memory."""


class Helpers(Generic[Argument, Result]):
    """Some processes that can each call one function. They run until `close`, and any thread may call them.

    Parameters
    ----------
    function : callable
        It takes an argument, and an event that is set when it should give up. It must not return None. It must be fit
        for `pickle`, as must its argument and its result. The helpers get it as it is now, without any later changes.
    count : int
        The number of processes to start.
    """

    def __init__(self, function: Callable[[Argument, threading.Event], Result], count: int) -> None:
        self._processes: list[_Process] = []
        self._free: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        self._introductions: list[threading.Thread] = []
        if count == 0:
            return
        pickled_function = pickle.dumps(function)
        for _ in range(count):
            with suppress(OSError):  # the system allows no more processes
                self._add_helper(function.__module__, pickled_function)

    def call(self, argument: Argument) -> Result | None:
        """Return the function's result from a free helper, or None if none is free. It may raise HelperLostError."""
        try:
            process = self._free.get_nowait()
        except queue.Empty:
            return None
        result: Result = self._ask(process, pickle.dumps(argument))
        return result

    def stop(self) -> None:
        """Tell the helpers to give up. Any calls that are under way then return soon."""
        for process in self._processes:
            assert process.stdin is not None
            with suppress(OSError):
                process.stdin.close()

    def close(self) -> None:
        """End the helpers at once, even those that are still starting. No call may be under way."""
        for process in self._processes:
            process.kill()
        for introduction in self._introductions:
            introduction.join()
        self.stop()
        for process in self._processes:
            assert process.stdout is not None
            process.stdout.close()
            process.wait()

    def _add_helper(self, module: str, pickled_function: bytes) -> None:
        """Take the helper that was started ahead, or start one. It becomes free once it has received the function."""
        is_ahead = bool(_started_ahead) and _started_ahead[-1].poll() is None
        process = _started_ahead.pop() if is_ahead else _start_helper(module)
        self._processes.append(process)

        def introduce() -> None:
            with suppress(HelperLostError):  # it has been given no work, so nothing is lost
                self._ask(process, pickled_function)

        introduction = threading.Thread(target=introduce)
        introduction.start()
        self._introductions.append(introduction)
        if is_ahead:
            introduction.join(MAX_WAIT_FOR_HELPER)

    def _ask(self, process: _Process, message: bytes) -> Any:
        """Send a helper a pickle, and return its reply, after which it is free."""
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            _send(process.stdin, message)  # as bytes, which the helper can take in while it is still importing
            reply = pickle.load(process.stdout)
        except _LOST_HELPER_ERRORS as error:
            raise HelperLostError from error
        self._free.put(process)
        return reply


def _start_helper(module: str) -> _Process:
    # It must find the same modules as this process. The option -P keeps the working folder from coming before them.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, module]
    # In a session of its own, it does not get the terminal's Ctrl-C while it is too young to ignore that.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


# The functions below run in a helper.


def _serve(module: str) -> None:
    """Import a module, receive the function, and then reply to each argument with its result."""
    # A scheduler, or a console of Windows, sends these signals to all of a job's processes.
    # The parent acts on them, and stops its helpers tidily.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    requests = _take_stream(descriptor=0, mode="rb")
    replies = _take_stream(descriptor=1, mode="wb")
    messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    is_stopped = threading.Event()

    def listen() -> None:
        with requests, suppress(*_LOST_HELPER_ERRORS):
            while True:
                messages.put(pickle.load(requests))
        is_stopped.set()
        messages.put(None)

    threading.Thread(target=listen, daemon=True).start()
    with no_garbage_collection():  # importing torch would set off several collections, which find nothing
        importlib.import_module(module)
    gc.freeze()
    try:
        introduction = messages.get(timeout=MAX_WAIT_FOR_FUNCTION)
    except queue.Empty:
        return
    if introduction is None:
        return
    function = pickle.loads(introduction)
    with suppress(BrokenPipeError), replies, reuse_freed_memory():
        _send(replies, None)
        for message in iter(messages.get, None):
            _send(replies, function(pickle.loads(message), is_stopped))


def _take_stream(descriptor: int, mode: str) -> IO[bytes]:
    """Return a standard stream, and put the null device in its place, so that no library can read it or print to it."""
    stream = os.fdopen(os.dup(descriptor), mode)
    with Path(os.devnull).open(mode) as null:
        os.dup2(null.fileno(), descriptor)
    return stream


if __name__ == "__main__":
    _serve(sys.argv[1])
