"""A model as one safetensors file, with its description as JSON in the header. Nothing in it is executed."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor
from torch.nn import functional

from napari_esure.data.context import NEAREST
from napari_esure.errors import InputError, cause
from napari_esure.networks.fusion import closed_weights
from napari_esure.networks.model import Model
from napari_esure.networks.model_header import Description, Header, decode_description, encode_description
from napari_esure.networks.stem_and_head import CONTEXT_INPUTS
from napari_esure.settings import NETWORKS

# The version that is written, and the newest that is read. Format 2 added a checksum and the long context, and
# format 3 the setting `remove`. A setting that a file lacks has its default.
FORMAT = 3
MAX_BYTES = 2**28  # that are read; a model has a few million
KEY = "napari_esure"  # of the header, among the safetensors metadata


class SavedModel(NamedTuple):
    """The file that holds a model, and the SHA-256 of its bytes."""

    path: Path
    sha256: str


def encode(model: Model, description: Description) -> bytes:
    """Return the bytes of a model's file."""
    header = _header(model, description)
    header["version"] = version("napari-esure")
    weights = _weights(model)
    header["checksum"] = _checksum(header, weights)
    return safetensors.torch.save(weights, {KEY: json.dumps(header)})


def sha256_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def fingerprint(model: Model, description: Description) -> str:
    """Return a checksum that is the same before saving and after loading, whichever release saved the model."""
    return _checksum(_header(model, description), _weights(model))


def _header(model: Model, description: Description) -> Header:
    header = encode_description(description)
    header |= {"format": FORMAT, "network": model.network, "components": model.components}
    # The checksum must be of what is read back, which has lists for tuples and no NumPy numbers.
    return dict(json.loads(json.dumps(header, default=float)))


def _weights(model: Model) -> dict[str, Tensor]:
    return {name: weight.cpu().contiguous() for name, weight in model.state_dict().items()}


def _checksum(header: Header, weights: dict[str, Tensor]) -> str:
    total = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(weights):
        total.update(weights[name].numpy().tobytes())
    return total.hexdigest()


def load(path: Path) -> tuple[Model, Description, SavedModel]:
    """Open a model file of any released format."""
    if not path.is_file():
        raise InputError(f"The model {path} does not exist.")
    try:
        with path.open("rb") as file:  # safetensors itself opens only names in UTF-8
            content = file.read(MAX_BYTES)
        weights = safetensors.torch.load(content)
        header = json.loads(json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"][KEY])
        if header["format"] <= FORMAT:
            _check_whole(header, weights)
            if header["format"] == 1:
                _migrate_from_1(header, weights)
            saved = SavedModel(path.absolute(), sha256_of(content))
            return _model(header, weights), decode_description(header), saved
    except OSError as error:
        raise InputError(f"{path} cannot be read: {cause(error)}.") from error
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"{path} is not a napari-esure model, or is damaged ({cause(error)[:120]}).") from error
    raise InputError(f"{path} was saved by napari-esure {header.get('version')}; upgrade to open it.")


def _check_whole(header: Header, weights: dict[str, Tensor]) -> None:
    if header["format"] == 1 and "checksum" not in header:
        # A copy that was broken off leaves zeros, and training leaves no hidden filter so.
        if not all(weight.any() for name, weight in weights.items() if name.startswith("body") and weight.ndim == 4):
            raise ValueError("some of its weights are zeroed")
    elif header.pop("checksum") != _checksum(header, weights):
        raise ValueError("its checksum does not match")
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise ValueError("its weights are not finite")


def _migrate_from_1(header: Header, weights: dict[str, Tensor]) -> None:
    header["start"] = None
    for each in header["calibrations"]:
        each["encoding"] = each.pop("speckle") or {1: "grey", 2: "complex", 3: "RGB"}[header["components"]]
        for model in (*each["measured"], *each["noise"]):
            model |= {"rival_sigma": 0.0, "is_counted": False}
    weights["ends.conditioning.weight"] = functional.pad(weights.pop("ends.traits.weight"), (0, 2))  # it knew no tails
    # It saw the planes at -3, -2, -1, 1, 2 and 3, and averaged none of them beforehand.
    nearest = weights["ends.neighbours.weight"].unflatten(1, (NEAREST, -1))[:, [2, 3, 1, 4, 0, 5]]
    weights["ends.neighbours.weight"] = functional.pad(nearest, (0, 0) * 3 + (0, CONTEXT_INPUTS - NEAREST)).flatten(
        1, 2
    )
    weights |= {f"fusion.{name}": weight for name, weight in closed_weights().items()}


def _model(header: Header, weights: dict[str, Tensor]) -> Model:
    if header["network"] not in NETWORKS or header["components"] not in (1, 2, 3):
        raise ValueError("unknown network")
    model = Model(header["network"], header["components"])
    model.load_state_dict(weights)
    return model.eval().requires_grad_(False)
