"""A model as one safetensors file, with its description as JSON in the header. Nothing in it is executed."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from napari_esure.data.channel import Scale
from napari_esure.errors import InputError
from napari_esure.events import Checkpoint
from napari_esure.io.writing import whole_or_absent
from napari_esure.model import Model
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import Settings

FORMAT = 1
KEY = "napari_esure"


@dataclass(frozen=True)
class Calibration:
    """The noise of a channel in training, as measured and as used. The latter also fixes the scaling."""

    measured: tuple[NoiseModel, ...]
    noise: tuple[NoiseModel, ...]
    speckle: Scale | None


@dataclass(frozen=True)
class Description:
    settings: Settings
    calibrations: tuple[Calibration, ...]
    method: str
    device: str
    steps: int = 0
    seconds: float = 0.0
    optimism: tuple[float, float] = (0.0, 0.0)  # of SURE on the training pixels, and its standard error
    history: tuple[Checkpoint, ...] = field(default=(), repr=False)


def save(path: Path, model: Model, description: Description) -> None:
    header = {"format": FORMAT, "version": version("napari-esure"), "network": model.network}
    header |= {"components": model.components, **asdict(description)}
    weights = {name: weight.cpu().contiguous() for name, weight in model.state_dict().items()}
    with whole_or_absent(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(weights, {KEY: json.dumps(header, default=float)}))


def load(path: Path) -> tuple[Model, Description]:
    if not path.is_file():
        raise InputError(f"The model {path} does not exist.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[KEY])
        if header["format"] > FORMAT:
            raise InputError(f"{path} was saved by napari-esure {header['version']}; upgrade to open it.")
        if header["network"] not in ("unet", "dncnn") or header["components"] not in (1, 2, 3):
            raise ValueError("unknown network")
        model = Model(header["network"], header["components"])
        model.load_state_dict(safetensors.torch.load_file(path))
        if not all(weight.isfinite().all() for weight in model.state_dict().values()):
            raise ValueError("its weights are not finite")
        return model.eval().requires_grad_(False), _description(header)
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is not a napari-esure model, or is damaged ({str(error)[:100]}).") from error


def _description(header: dict[str, Any]) -> Description:
    def models(described: list[dict[str, Any]]) -> tuple[NoiseModel, ...]:
        return tuple(map(NoiseModel.from_dict, described))

    return Description(
        Settings(**header["settings"]),
        tuple(Calibration(models(c["measured"]), models(c["noise"]), c["speckle"]) for c in header["calibrations"]),
        **{name: header[name] for name in ("method", "device", "steps", "seconds")},
        optimism=tuple(header["optimism"]),
        history=tuple(Checkpoint(**point) for point in header["history"]),
    )
