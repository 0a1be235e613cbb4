"""A graph in the formats that other programs load, and running it from them.

Both are traced. torch deprecates that, but QuPath loads only TorchScript, and its newer exporter to ONNX starts at
opset 18, which older engines of deepImageJ lack.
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
from napari_esure.export.graph import INPUT, OUTPUT, Graph
from napari_esure.io.common import import_optional

OPSET = 15  # with IR version 8; ONNX Runtime reads both from 1.10 on
TRACED_SHAPE = 1, 1, 21, 35  # any would do, but for the one that the result is checked on


def as_onnx(graph: Graph, notes: str) -> bytes:
    file, axes = io.BytesIO(), {0: "batch", 2: "y", 3: "x"}
    names: dict[str, Any] = {"input_names": [INPUT], "output_names": [OUTPUT]}
    names["dynamic_axes"] = {INPUT: axes, OUTPUT: axes}
    with _quietly():
        torch.onnx.export(graph, _example(), file, dynamo=False, opset_version=OPSET, **names)  # type: ignore[arg-type]
    model = import_optional("onnx").load_from_string(file.getvalue())
    model.doc_string = notes
    return model.SerializeToString()


def run_onnx(content: bytes, frames: Array) -> Array:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or its newer builds report to Microsoft once imported
    runtime = import_optional("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1  # the frames are small, and its own choice ignores a cluster's limits
    return runtime.InferenceSession(content, options, ["CPUExecutionProvider"]).run(None, {INPUT: frames})[0]


def as_torchscript(graph: Graph) -> bytes:
    file = io.BytesIO()
    with _quietly():
        traced = torch.jit.trace(graph, _example(), check_trace=False)
        _follow_the_input(traced.graph)
        torch.jit.save(traced, file)
    return _without_sources(file)


def run_torchscript(content: bytes, frames: Array) -> Array:
    with _quietly():
        return torch.jit.load(io.BytesIO(content))(torch.from_numpy(frames)).numpy()


def _example() -> tuple[torch.Tensor]:
    return (torch.zeros(TRACED_SHAPE, dtype=torch.float32),)


def _follow_the_input(code: Any) -> None:
    """Tracing writes "cpu" wherever a tensor is made, which would fail on a GPU."""
    device = code.create("prim::device", [[*code.inputs()][-1]])
    device.output().setType(torch.DeviceObjType.get())
    code.prependNode(device)
    for constant in code.findAllNodes("prim::Constant"):
        if constant.output().type() == device.output().type():
            constant.output().replaceAllUsesWith(device.output())


def _without_sources(archive: io.BytesIO) -> bytes:
    """Its records for debugging hold the paths of the calling code, and so often the user's name."""
    file = io.BytesIO()
    with zipfile.ZipFile(archive) as whole, zipfile.ZipFile(file, "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))
    return file.getvalue()


@contextmanager
def _quietly() -> Iterator[None]:
    """torch warns that tracing is deprecated, and that a trace may not suit other inputs, which `Trial` checks."""
    with warnings.catch_warnings(action="ignore"):
        yield
