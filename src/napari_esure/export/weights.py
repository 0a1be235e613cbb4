"""Convert a model to ONNX and to TorchScript, which other programs load, and run it from each to check it.

Both are made by tracing, which records the operations that the model runs on an example input. torch deprecates
tracing, but QuPath loads only TorchScript, and torch's newer exporter to ONNX starts at opset 18, which older engines
of deepImageJ lack.
"""

import io
import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from napari_esure.data.array_types import Array
from napari_esure.export.graph import INPUT_NAME, OUTPUT_NAME, Graph
from napari_esure.io.common import import_optional

# The version of ONNX's set of operators. It comes with version 8 of the file format, and ONNX Runtime reads both from
# its release 1.10 on.
OPSET = 15
# The (batch, 1, y, x) of the input that is traced. Any shape would do, but it must differ from the shape on which the
# export is checked, or a size that tracing had frozen would go unnoticed.
TRACED_SHAPE = (1, 1, 21, 35)


def to_onnx(graph: Graph, notes: str) -> bytes:
    """Return an ONNX file that takes any number of planes of any size, with `notes` as its description."""
    file = io.BytesIO()
    dynamic_axes = {0: "batch", 2: "y", 3: "x"}
    with _ignore_tracing_warnings():
        torch.onnx.export(
            graph,
            _make_example_inputs(),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_axes={INPUT_NAME: dynamic_axes, OUTPUT_NAME: dynamic_axes},
        )
    model = import_optional("onnx").load_from_string(file.getvalue())
    model.doc_string = notes
    return model.SerializeToString()


def run_onnx(content: bytes, frames: Array) -> Array:
    """Return the result of an ONNX file for float32 frames of shape (batch, 1, y, x)."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or newer builds of ONNX Runtime report to Microsoft
    runtime = import_optional("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1  # the frames are small, and the default number ignores a cluster's limits
    session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return session.run(None, {INPUT_NAME: frames})[0]


def to_torchscript(graph: Graph) -> bytes:
    """Return a TorchScript file that runs on whichever device its input is on."""
    file = io.BytesIO()
    with _ignore_tracing_warnings():
        traced = torch.jit.trace(graph, _make_example_inputs(), check_trace=False)
        _use_input_device(traced.graph)
        torch.jit.save(traced, file)
    return _strip_debug_records(file)


def run_torchscript(content: bytes, frames: Array) -> Array:
    """Return the result of a TorchScript file for float32 frames of shape (batch, 1, y, x)."""
    with _ignore_tracing_warnings():
        return torch.jit.load(io.BytesIO(content))(torch.from_numpy(frames)).numpy()


def _make_example_inputs() -> tuple[torch.Tensor]:
    return (torch.zeros(TRACED_SHAPE, dtype=torch.float32),)


def _use_input_device(code: Any) -> None:
    """Replace each constant device in traced code by the device of the input.

    Tracing writes "cpu" wherever a tensor is made, which would fail on a GPU.
    """
    input_tensor = list(code.inputs())[-1]  # the first is the module itself
    device = code.create("prim::device", [input_tensor])
    device.output().setType(torch.DeviceObjType.get())
    code.prependNode(device)
    for constant in code.findAllNodes("prim::Constant"):
        if constant.output().type() == device.output().type():
            constant.output().replaceAllUsesWith(device.output())


def _strip_debug_records(archive: io.BytesIO) -> bytes:
    """Remove a TorchScript file's debugging records, which hold the code's paths, and so often the user's name."""
    file = io.BytesIO()
    with zipfile.ZipFile(archive) as whole, zipfile.ZipFile(file, "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))
    return file.getvalue()


@contextmanager
def _ignore_tracing_warnings() -> Iterator[None]:
    """Hide torch's warnings that tracing is deprecated and may not suit other inputs, which we check."""
    with warnings.catch_warnings(action="ignore"):
        yield
