"""Replaying a training step as one CUDA graph. Launching its thousand small kernels one by one would take far longer.

This follows the section "CUDA Graphs" of torch's notes on CUDA semantics.
"""

from collections import deque
from collections.abc import Callable

import torch

from napari_esure.errors import cause
from napari_esure.events import Notice
from napari_esure.garbage import no_garbage_collection
from napari_esure.networks.parallel import lock_device

EAGER_STEPS = 3  # before the capture; they choose the kernels and allocate the libraries' workspaces
MIN_STEPS_LEFT = 20  # on an H100 a capture took 0.13 s and saved 18 ms a step, so this repays it twice over
MAX_QUEUED_STEPS = 2  # keeps the card busy, while the clock and a request to stop still follow it


class GraphedStep:
    """Takes a step eagerly at first, and from then on as a graph, if enough steps are left to repay its capture."""

    def __init__(self, step: Callable[[], None], generator: torch.Generator) -> None:
        self._step = step
        self._generator = generator
        self._device = generator.device
        self._stream = torch.cuda.Stream(self._device)
        self._eager_steps = 0
        self._has_tried = False
        self._graph: torch.cuda.CUDAGraph | None = None
        self._queued: deque[torch.cuda.Event] = deque()

    @staticmethod
    def suits(device: torch.device) -> bool:
        return device.type == "cuda"

    def take(self, steps_left: float) -> Notice | None:
        """Take one step. Return a notice if the capture has failed, after which all steps are eager."""
        notice = None
        with torch.cuda.device(self._device):
            if not self._has_tried and self._eager_steps >= EAGER_STEPS and steps_left >= MIN_STEPS_LEFT:
                self._has_tried = True
                notice = self._capture()
            if self._graph is None:
                self._take_eagerly()
            else:
                self._replay(self._graph)
        return notice

    def _take_eagerly(self) -> None:
        """Take it on the stream that a capture would use."""
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            self._step()
        usual.wait_stream(self._stream)
        self._eager_steps += 1

    def _capture(self) -> Notice | None:
        """Record the step's kernels, without running them."""
        generators = self._generator, torch.cuda.default_generators[torch.cuda.current_device()]
        states = [generator.clone_state() for generator in generators]
        graph = torch.cuda.CUDAGraph()
        try:
            graph.register_generator_state(self._generator)
            with (
                lock_device(self._device),
                no_garbage_collection(),  # freeing an older graph would spoil this one
                torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails does not leave its own stream
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._step()
        except RuntimeError as error:
            for generator, state in zip(generators, states, strict=True):  # which it leaves unusable
                generator.graphsafe_set_state(state)
            return Notice(f"Training goes on without a CUDA graph, and so more slowly: {cause(error)}.")
        self._graph = graph
        return None

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        if len(self._queued) == MAX_QUEUED_STEPS:
            self._queued.popleft().synchronize()
        graph.replay()
        self._queued.append(torch.cuda.current_stream().record_event())
