import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import helper_jobs
import numpy as np
import psutil
import pytest
from scenes import blobs, white
from script import run, visible

from napari_esure.io import guard
from napari_esure.workflows import head_start, helpers, small_files
from napari_esure.workflows.helpers import Helpers

PATIENCE = 120  # seconds; it only keeps a broken test from hanging


def wait_for(get_answer):
    deadline = time.monotonic() + PATIENCE
    while not (answer := get_answer()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return answer


def has_text(path, text):
    return path.exists() and path.read_text() == text


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ready():
    """One helper that has started, and the number of its process."""
    with closing(Helpers(helper_jobs.obey, 1)) as started:
        yield started, wait_for(lambda: started.call("report"))


def test_a_helper_is_another_process_that_ends_with_the_block(ready):
    started, pid = ready
    assert pid != os.getpid()
    assert started.call("report") == pid
    started.close()
    assert not psutil.pid_exists(pid)


def test_a_lost_helper_leaves_the_work_to_the_caller(ready):
    started, _ = ready
    with pytest.raises(helpers.HelperLostError):
        started.call("crash")
    assert started.call("report") is None


def test_no_helper_is_needed_where_none_can_start(monkeypatch):
    monkeypatch.setattr(sys, "executable", "absent-python")
    with helpers.start_ahead("helper_jobs"), closing(Helpers(helper_jobs.obey, 1)) as started:
        assert started.call("report") is None


def test_a_busy_helper_is_not_waited_for_and_can_be_stopped(ready, tmp_path):
    started, pid = ready
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(started.call, tmp_path / "state")
        wait_for(lambda: has_text(tmp_path / "state", "waiting"))
        other_answer = started.call("report")
        started.stop()
        assert call.result(PATIENCE) == pid
    assert other_answer is None


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
def test_a_helper_leaves_signals_to_its_parent(ready):
    started, pid = ready
    os.kill(pid, signal.SIGINT)
    os.kill(pid, signal.SIGTERM)
    assert started.call("report") == pid


def test_a_helper_stops_tidily_when_its_parent_is_killed(tmp_path):
    program = f"""
import pathlib, sys
sys.path.append({str(Path(helper_jobs.__file__).parent)!r})
import helper_jobs
from napari_esure.workflows.helpers import Helpers
started = Helpers(helper_jobs.obey, 1)
while True:
    started.call(pathlib.Path("state"))
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as parent:
        wait_for(lambda: has_text(tmp_path / "state", "waiting"))
        parent.kill()
        _, errors = parent.communicate(timeout=PATIENCE)  # the helper holds that pipe until it ends
    assert (has_text(tmp_path / "state", "stopped"), errors) == (True, b"")


def test_a_helper_that_was_started_ahead_is_used_or_else_ended():
    with helpers.start_ahead("helper_jobs"):
        (used,) = helpers._started_ahead
        with closing(Helpers(helper_jobs.obey, 1)) as started:
            assert started._processes == [used]
            assert wait_for(lambda: started.call("report"))
    with helpers.start_ahead("helper_jobs"):
        (unused,) = helpers._started_ahead
    assert unused.poll() is not None


@pytest.mark.parametrize(("file_count", "threads", "helper_count"), [(32, "2", 1), (31, "2", 0), (32, "1", 0)])
def test_only_many_files_on_several_cores_get_a_head_start(monkeypatch, tmp_path, file_count, threads, helper_count):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    for number in range(file_count):
        (tmp_path / f"{number}.tif").touch()
    with head_start.give_head_start([tmp_path]):
        assert len(helpers._started_ahead) == helper_count


def put_fields():
    Path("in").mkdir()
    for seed in range(6):
        np.save(f"in/{seed}.npy", white(100 * blobs((48, 48)) + 100, 10, seed))


def test_a_batch_outlives_its_helper_and_tidies_up_after_it(model_path, monkeypatch):
    def lose(*_):
        with subprocess.Popen([sys.executable, "-c", ""]) as ended:
            Path(f"out/.napari-esure-{guard._MACHINE_ID}-{ended.pid}-{'0' * 12}.partial").touch()
        raise helpers.HelperLostError

    put_fields()
    monkeypatch.setattr(Helpers, "call", lose)
    done = run("apply", model_path, "in", "-o", "out", "--passes", 1)
    assert (done.exit_code, "A helper process has ended early" in done.stderr) == (0, True)
    assert visible(Path("out")) == visible(Path("in"))


def test_a_batch_is_the_same_whether_helpers_or_threads_restore_it(model_path, monkeypatch, with_threads):
    class Patient(Helpers):
        """Helpers that get every chunk, however slowly they start."""

        def call(self, argument):
            sent.append(argument)
            return wait_for(lambda: Helpers.call(self, argument))

    def apply(output):
        return run("apply", model_path, "in", "-o", output, "--passes", 1, "--device", "cpu")

    put_fields()
    np.save("in/constant.npy", np.ones((48, 48)))
    with_threads(2)
    by_threads = apply("threads")
    sent = []
    monkeypatch.setattr(small_files, "MIN_FILES_FOR_HELPERS", 2)
    monkeypatch.setattr(small_files, "Helpers", Patient)
    by_helpers = apply("helpers")

    assert sum(len(chunk) for chunk, _ in sent) == 7
    assert "6 results were written, but 1 failed:\n  constant.npy: constant.npy is constant" in by_helpers.stderr
    assert by_helpers.stderr.replace("helpers", "threads") == by_threads.stderr
    for name in [*visible(Path("threads")), "summary.csv"]:
        assert Path("helpers", name).read_bytes() == Path("threads", name).read_bytes()
    assert "6 of the results were there already" in apply("helpers").stderr
