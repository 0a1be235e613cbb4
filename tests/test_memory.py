import ctypes
import platform
from unittest.mock import Mock, call

import pytest

from napari_esure import memory


@pytest.fixture
def glibc(monkeypatch):
    library = Mock()
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    return library


def test_memory_is_handed_back_only_when_the_last_job_ends(glibc):
    with memory.reuse_freed_memory():
        with memory.reuse_freed_memory():
            pass
        assert glibc.mock_calls[-1] == call.mallopt(memory.M_TOP_PAD, memory.THREAD_HEAP)
    assert glibc.mock_calls[-2:] == [call.mallopt(memory.M_TOP_PAD, memory.DEFAULT_TOP_PAD), call.malloc_trim(0)]


def test_another_c_library_is_left_alone(glibc, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    with memory.reuse_freed_memory():
        pass
    assert glibc.mock_calls == []
