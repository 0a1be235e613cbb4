import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from napari_esure.networks.parallel import parallel_map

CPU = torch.device("cpu")


def test_jobs_run_at_once_on_shares_of_the_threads_and_come_back_in_order(with_threads):
    with_threads(8)
    together = threading.Barrier(4, timeout=20)

    def job(number):
        together.wait()
        return number, torch.get_num_threads()

    results = parallel_map((functools.partial(job, number) for number in range(8)), CPU)
    assert next(results) == (0, 2)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(torch.get_num_threads).result() == torch.get_num_threads() == 8
    assert [*results] == [(number, 2) for number in range(1, 8)]


def test_a_lone_job_keeps_all_the_threads(with_threads):
    with_threads(4)
    assert [*parallel_map([torch.get_num_threads], CPU)] == [4]


def test_a_lane_and_mps_get_no_lanes(with_threads):
    def stays(device):
        return set(parallel_map([threading.get_ident] * 3, device)) == {threading.get_ident()}

    with_threads(8)
    assert (stays(CPU), stays(torch.device("mps"))) == (False, True)
    assert all(parallel_map([functools.partial(stays, CPU)] * 2, CPU))


def test_closing_drops_the_jobs_that_are_far_ahead(with_threads):
    with_threads(2)
    done = []
    stop = threading.Event()
    results = parallel_map((functools.partial(done.append, number) for number in range(100)), CPU, stop.set)
    next(results)
    results.close()
    assert len(done) <= 4
    assert stop.is_set()
