from functools import partial

import numpy as np
import pytest
import torch
from scenes import blobs, complex_noise, rmse
from script import run

import napari_esure as ne
from napari_esure.networks.model import load_starting_model
from napari_esure.reconstruction import solver
from napari_esure.reconstruction.gsure import gsure
from napari_esure.reconstruction.kspace import coils, job
from napari_esure.reconstruction.kspace.fourier import Fourier, to_coil_images
from napari_esure.reconstruction.kspace.noise import estimate_noise_covariance
from napari_esure.reconstruction.operators import NumpyOperator, from_components, to_components
from napari_esure.reconstruction.problem import ProbedProblem, Problem

SHAPE, ROWS = (64, 48), np.arange(64)[:, None]
MASK = np.broadcast_to((np.random.default_rng(0).random((64, 1)) < 0.4) | (abs(ROWS - 32) < 5), SHAPE)
COMB = np.broadcast_to((ROWS % 3 == 2) | (abs(ROWS - 32) < 9), SHAPE)
Y, X = np.indices(SHAPE) / np.reshape(SHAPE, (2, 1, 1)) - 0.5
FULL = (30 + 70 * (blobs(SHAPE) > 0.5)) * np.exp(2j * Y)
HEAD = FULL * (np.hypot(Y, X) < 0.38)
MAPS = 1 / (X + 1j * Y - 0.9 * np.exp(2j * np.pi * np.arange(6) / 6)[:, None, None]) ** 2
MAPS /= np.linalg.norm(MAPS, axis=0)


def transform(image):
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image, (-2, -1)), norm="ortho"), (-2, -1))


def with_coils(image, mixing=0.5 * np.eye(6)):  # noqa: B008
    return COMB * (transform(MAPS * image) + np.tensordot(mixing, complex_noise(MAPS.shape), 1))


def error(kspace, clean, **options):
    return rmse(np.abs(ne.reconstruct(kspace, axes="CYX", coils="C", steps=1, **options)), np.abs(clean))


def test_the_transform_has_its_adjoint():
    operator = Fourier(MASK[:63], complex_noise((3, 2, 63, 48)))
    x, y = complex_noise((2, 63, 48), 2), complex_noise((3, 63, 48), 3)
    assert np.vdot(operator.forward(x), y) == pytest.approx(np.vdot(x, operator.adjoint(y)))


def test_gsure_is_unbiased_for_the_projected_error_and_blind_to_the_null_space():
    fourier, x, gaps = Fourier(MASK, np.ones((1, 1, *SHAPE))), 5 * blobs(SHAPE)[None] * np.exp(0.5j), []
    unseen, rng = to_components(to_coil_images(~MASK * complex_noise(x.shape))), np.random.default_rng(0)

    def h(problem):
        image = fourier.adjoint(from_components(problem.target))
        return to_components(np.tanh(abs(image) / 3) * image)

    for seed in range(100):
        y = fourier.forward(x) + MASK * complex_noise(x.shape, seed)
        trial = ProbedProblem.with_white_noise(
            Problem.with_unit_noise(NumpyOperator(fourier, 1), y, MASK, torch.device("cpu")), rng
        )
        estimate, shifted = (gsure(trial, h(trial.problem) + more, h(trial.perturbed) + more) for more in (0, unseen))
        assert float(shifted) == pytest.approx(float(estimate), abs=0.1)
        gaps.append(float(estimate) - np.sum(abs(fourier.forward(from_components(h(trial.problem)) - x)) ** 2))
    assert abs(np.mean(gaps)) < 3 * np.std(gaps) / 10


def test_gsure_alone_trains_the_last_denoising(monkeypatch):
    """The shipped weights leave training little to gain; random ones leave much, at a learning rate to suit them."""
    monkeypatch.setattr(solver, "load_starting_model", partial(load_starting_model, from_scratch=True))
    monkeypatch.setattr(solver, "LEARNING_RATE", 0.01)
    kspace = transform(clean := 100 * blobs(SHAPE)) + 10 * complex_noise(SHAPE)
    solve = partial(ne.reconstruct, kspace, mask=np.ones(SHAPE), sigma=10, regulariser=0)
    assert rmse(solve(steps=30), clean) < 0.9 * rmse(solve(steps=1), clean)


def test_any_operator_can_be_inverted():
    class Scaled:
        def forward(self, x):
            return 7 * MASK * transform(x)

        def adjoint(self, y):
            return 7 * to_coil_images(MASK * y[None])[0]

    kspace = MASK * (transform(HEAD) + 2 * complex_noise(SHAPE))
    zero_filled = rmse(Scaled().adjoint(kspace) / 7, HEAD)
    assert rmse(ne.reconstruct(kspace, mask=MASK, steps=2), HEAD) < 0.8 * zero_filled
    assert rmse(ne.reconstruct(7 * kspace, operator=Scaled(), sigma=14, steps=2), HEAD) < 0.8 * zero_filled


def test_the_noise_is_measured_though_the_outer_samples_hold_signal():
    smooth = 100 * blobs((128, 128)) * (np.hypot(*(np.indices((128, 128)) - 64)) < 35)
    kspace = transform(smooth) + 0.2 * complex_noise(smooth.shape)
    assert kspace[:10].real.std() > 1
    assert np.sqrt(estimate_noise_covariance(kspace[None], np.ones(smooth.shape, bool)).real) == pytest.approx(
        0.2, rel=0.2
    )


def test_coils_give_one_image_on_the_scale_of_their_root_sum_of_squares(tmp_path):
    np.save(tmp_path / "k.npy", np.moveaxis(kspace := with_coils(HEAD), 0, -1))
    done = run(
        "reconstruct", tmp_path / "k.npy", "--axes", "YXC", "--coils", "c", "--steps", 1, "-o", tmp_path / "x.npy"
    )
    assert "6 coils" in done.stderr
    zero_filled = rmse(np.linalg.norm(to_coil_images(kspace), axis=0), np.abs(HEAD))
    assert rmse(np.abs(np.load(tmp_path / "x.npy")), np.abs(HEAD)) < 0.3 * zero_filled


def test_whitening_keeps_a_noisy_coil_from_spoiling_the_image(monkeypatch):
    kspace = with_coils(HEAD, np.diag([1, 1, 1, 1, 1, 12.0]) + 0.5)
    whitened = error(kspace, HEAD)
    monkeypatch.setattr(
        job, "whitening_matrix", lambda covariance: np.eye(6) / np.sqrt(covariance.diagonal().real.mean())
    )
    assert whitened < 0.9 * error(kspace, HEAD)


def test_an_object_that_fills_the_field_gets_a_second_set_of_maps(monkeypatch):
    with_two = error(with_coils(FULL), FULL, mask=COMB)
    monkeypatch.setattr(coils, "SECOND_SET_FADE", (2, 3))
    assert with_two < 0.7 * error(with_coils(FULL), FULL, mask=COMB)


def test_each_plane_of_a_series_is_solved_and_an_empty_one_stays_so():
    stack = ne.Stack(np.stack([with_coils(HEAD), 0 * MAPS, 3 * with_coils(HEAD)], 1), "QTYX")
    result = ne.reconstruct(stack, coils="Q", mask=np.broadcast_to(COMB, SHAPE), steps=1)
    assert not result[1].any()
    assert rmse(result[2], 3 * result[0]) < 0.05
    with pytest.raises(ne.InputError, match="axes of"):
        ne.reconstruct(stack, coils="C")


def test_a_mask_like_the_kspace_has_its_axes():
    kspace = with_coils(HEAD)
    turned = ne.reconstruct(kspace.T, axes="XYC", coils="C", mask=kspace.T != 0, steps=1)
    assert rmse(turned.T, ne.reconstruct(kspace, axes="CYX", coils="C", steps=1)) < 1e-3


def test_a_mask_of_lines_stands_for_every_sample_in_them():
    kspace = transform(HEAD) + complex_noise(SHAPE)
    np.testing.assert_array_equal(*(ne.reconstruct(kspace, mask=mask, steps=1) for mask in (COMB[:, :1], COMB)))


def test_slices_of_air_do_not_pass_for_uncentred():
    kspace = complex_noise((6, *SHAPE)) + (np.arange(6) == 2)[:, None, None] * transform(HEAD)
    assert rmse(ne.reconstruct(kspace, axes="ZYX", mask=np.ones(SHAPE), steps=1)[2], HEAD) < 1.4


@pytest.mark.parametrize(
    ("kspace", "given", "message"),
    [
        (np.fft.fft2(blobs(SHAPE)), {"mask": np.ones(SHAPE), "sigma": 1}, "fftshift"),
        (complex_noise(SHAPE), {"mask": MASK.T}, "mask has shape"),
        (blobs(SHAPE), {"mask": MASK}, "complex"),
        (complex_noise((2, 4, 8, 8)), {"axes": "CZYX", "coils": "C"}, "Give a mask"),
        (complex_noise((2, 8, 8)), {"axes": "CYX", "coils": "CY"}, "coils is"),
        (with_coils(HEAD), {"mask": COMB * (ROWS % 3 == 2), "axes": "CYX", "coils": "C"}, "fully sampled middle"),
    ],
)
def test_what_cannot_be_solved_is_refused(kspace, given, message):
    with pytest.raises(ne.InputError, match=message):
        ne.reconstruct(kspace, **given)
