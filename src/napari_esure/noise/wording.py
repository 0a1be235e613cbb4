"""Noise models in words and in JSON."""

from __future__ import annotations

from typing import Any

from napari_esure.noise.model import NoiseModel


def describe(model: NoiseModel) -> str:
    if model.sigma == 0:
        return "no noise"
    if model.looks:
        text = f"speckle of {model.looks:.2g} look{'' if round(model.looks, 1) == 1 else 's'}"
    elif model.model == "photon":
        sign = "−" if model.intercept < 0 else "+"
        line = f"{number(model.gain)} × brightness {sign} {number(abs(model.intercept))}"
        text = f"photon noise (variance = {line}; σ = {number(model.sigma)} at the mean)"
    else:
        text = f"Gaussian noise (σ = {number(model.sigma)})"
    if any(model.correlation.values()):
        text += ", correlated by {Y:.2f} along Y and {X:.2f} along X".format(**model.correlation)
    for line, sigma in (("row", model.row_sigma), ("column", model.column_sigma)):
        text += f", with {line} offsets of σ = {number(sigma)}" if sigma else ""
    return text


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def as_json(model: NoiseModel) -> dict[str, Any]:
    line = ("gain", "intercept", "skew", "read_noise")
    names = ("model", "sigma_mad", "sigma", *line, "looks", "correlation", "row_sigma", "column_sigma", "uncertainty")
    return {name: None if model.looks and name in line else getattr(model, name) for name in names}
