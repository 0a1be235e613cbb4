"""Saving a trained model as one file, and opening such a file of any released format.

The file is in the safetensors format, so nothing in it is executed. Its metadata hold a JSON header, with the
architecture, a checksum, and the description of training that `model_header.py` defines.
"""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor
from torch.nn import functional

from napari_esure.data.context import NEAREST_SLOT_COUNT
from napari_esure.errors import InputError, describe_error
from napari_esure.networks.fusion import make_closed_weights
from napari_esure.networks.model import Model
from napari_esure.networks.model_header import Description, Header, decode_description, encode_description
from napari_esure.networks.stem_and_head import CONTEXT_INPUTS
from napari_esure.settings import NETWORK_NAMES

# The version that is written, and the newest that is read. Format 2 added a checksum, and the averaging of a plane with
# distant ones (`fusion.py`). Format 3 added the setting `remove`. A setting that a file lacks has its default.
FORMAT = 3
HEADER_KEY = "napari_esure"  # under which the header is stored among the safetensors metadata
LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON, as an integer of this size
MAX_FILE_BYTES = 2**28  # no more is read, so that a wrong file cannot fill the memory; a model takes a few megabytes
MAX_CAUSE_CHARACTERS = 120  # a library's error is cut to this length in a message, since it can list every weight
ENCODING_BY_COMPONENTS = {1: "grey", 2: "complex", 3: "RGB"}  # the kinds of image that a network can take

# Format 1 gave the network the neighbouring planes at the offsets -3, -2, -1, 1, 2 and 3. These indices rearrange them
# into today's order, which is -1, 1, -2, 2, -3 and 3.
FORMAT_1_NEIGHBOUR_ORDER = (2, 3, 1, 4, 0, 5)
# The conditioning is the numbers that describe the noise to the network. Format 1 lacked its last two columns, which
# are the long-range correlation along Y and X.
FORMAT_1_MISSING_COLUMNS = 2


class SavedModel(NamedTuple):
    """The file that holds a model.

    Attributes
    ----------
    path : Path
        Its absolute path.
    sha256 : str
        The hash of its bytes, in hexadecimal.
    """

    path: Path
    sha256: str


def encode(model: Model, description: Description) -> bytes:
    """Return the bytes of a model's file."""
    header = _make_header(model, description)
    header["version"] = version("napari-esure")
    weights = _collect_weights(model)
    header["checksum"] = _compute_checksum(header, weights)
    return safetensors.torch.save(weights, {HEADER_KEY: json.dumps(header)})


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 hash of a file's bytes, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def compute_fingerprint(model: Model, description: Description) -> str:
    """Return a checksum that is the same before saving and after loading, whichever release saved the model."""
    return _compute_checksum(_make_header(model, description), _collect_weights(model))


def load(path: Path) -> tuple[Model, Description, SavedModel]:
    """Open a model file of any released format, or raise InputError.

    Returns
    -------
    model : Model
        The network, on the processor and ready to be applied.
    description : Description
        How it was trained.
    saved : SavedModel
        The file's path and hash.
    """
    if not path.is_file():
        raise InputError(f"The model {path} does not exist.")
    try:
        with path.open("rb") as file:  # safetensors itself opens only names in UTF-8
            content = file.read(MAX_FILE_BYTES)
        weights = safetensors.torch.load(content)
        header = _read_header(content)
        if header["format"] <= FORMAT:
            _check_integrity(header, weights)
            if header["format"] == 1:
                _migrate_header_from_format_1(header)
                _migrate_weights_from_format_1(weights)
            saved = SavedModel(path.absolute(), compute_sha256(content))
            return _build_model(header, weights), decode_description(header), saved
    except OSError as error:
        raise InputError(f"{path} cannot be read: {describe_error(error)}.") from error
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        reason = describe_error(error)[:MAX_CAUSE_CHARACTERS]
        raise InputError(f"{path} is not a napari-esure model, or is damaged ({reason}).") from error
    raise InputError(f"{path} was saved by napari-esure {header.get('version')}; upgrade to open it.")


def _make_header(model: Model, description: Description) -> Header:
    header = encode_description(description)
    header |= {"format": FORMAT, "network": model.network, "components": model.components}
    # The checksum must be of what is read back, which has lists for tuples and no NumPy numbers.
    return dict(json.loads(json.dumps(header, default=float)))


def _collect_weights(model: Model) -> dict[str, Tensor]:
    return {name: weight.cpu().contiguous() for name, weight in model.state_dict().items()}


def _compute_checksum(header: Header, weights: dict[str, Tensor]) -> str:
    checksum = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(weights):
        checksum.update(weights[name].numpy().tobytes())
    return checksum.hexdigest()


def _read_header(content: bytes) -> Header:
    length = int.from_bytes(content[:LENGTH_BYTES], "little")
    metadata = json.loads(content[LENGTH_BYTES : LENGTH_BYTES + length])["__metadata__"]
    return json.loads(metadata[HEADER_KEY])


def _check_integrity(header: Header, weights: dict[str, Tensor]) -> None:
    """Raise ValueError if the file is damaged. This removes the key "checksum" from `header`, in place."""
    if header["format"] == 1 and "checksum" not in header:
        # An interrupted copy can leave zeros in a file, whereas training never leaves a hidden layer's filters all
        # zero. Those filters are the weights of the `body` that have four axes.
        filters = [weight for name, weight in weights.items() if name.startswith("body") and weight.ndim == 4]
        if not all(weight.any() for weight in filters):
            raise ValueError("some of its weights are zeroed")
    else:
        saved_checksum = header.pop("checksum")
        if saved_checksum != _compute_checksum(header, weights):
            raise ValueError("its checksum does not match")
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise ValueError("its weights are not finite")


def _migrate_header_from_format_1(header: Header) -> None:
    """Add, in place, the keys that format 1 lacked."""
    header["start"] = None
    for channel in header["calibrations"]:
        # In format 1, "speckle" named the encoding of speckled data, and was empty for all other data.
        channel["encoding"] = channel.pop("speckle") or ENCODING_BY_COMPONENTS[header["components"]]
        for noise_model in (*channel["measured"], *channel["noise"]):
            noise_model |= {"rival_sigma": 0.0, "is_counted": False}


def _migrate_weights_from_format_1(weights: dict[str, Tensor]) -> None:
    """Rearrange the weights in place. Inputs that format 1 lacked get zeros, so the network computes what it did."""
    # "ends" is the first and last layers, and "traits" was format 1's name for the conditioning.
    conditioning = weights.pop("ends.traits.weight")
    weights["ends.conditioning.weight"] = functional.pad(conditioning, (0, FORMAT_1_MISSING_COLUMNS))

    # The axes become (output, neighbour, input, y, x).
    by_neighbour = weights["ends.neighbours.weight"].unflatten(1, (NEAREST_SLOT_COUNT, -1))
    reordered = by_neighbour[:, list(FORMAT_1_NEIGHBOUR_ORDER)]
    # The padding is a pair (before, after) for each axis, from the last. Only the axis of neighbours grows.
    padding = (0, 0, 0, 0, 0, 0, 0, CONTEXT_INPUTS - NEAREST_SLOT_COUNT)
    weights["ends.neighbours.weight"] = functional.pad(reordered, padding).flatten(1, 2)

    # Format 1 did not average a plane with its neighbours beforehand, so it gets a fusion network that does nothing.
    for name, weight in make_closed_weights().items():
        weights[f"fusion.{name}"] = weight


def _build_model(header: Header, weights: dict[str, Tensor]) -> Model:
    if header["network"] not in NETWORK_NAMES or header["components"] not in tuple(ENCODING_BY_COMPONENTS):
        raise ValueError("unknown network")
    model = Model(header["network"], header["components"])
    model.load_state_dict(weights)
    return model.eval().requires_grad_(False)
