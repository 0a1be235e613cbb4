import torch
from threadpoolctl import threadpool_info, threadpool_limits

from napari_esure.blas import one_blas_thread


def threads():
    return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}


def test_the_limit_lasts_until_its_last_user_is_done():
    first, second = one_blas_thread(), one_blas_thread()
    with threadpool_limits(2, "blas"):
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}


def test_torchs_threads_are_left_alone(with_threads):
    with_threads(2)
    with one_blas_thread():
        with_threads(3)
    assert torch.get_num_threads() == 3
