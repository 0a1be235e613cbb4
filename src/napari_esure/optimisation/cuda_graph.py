"""Speeding up training on a CUDA card, by capturing a training step once as a graph and then replaying it.

Taken eagerly, which is the usual way, a step launches its thousand small kernels one by one, and that takes far longer.
This follows the section "CUDA Graphs" of torch's notes on CUDA semantics.
"""

from collections import deque
from collections.abc import Callable

import torch

from napari_esure.errors import describe_error
from napari_esure.events import Notice
from napari_esure.garbage import no_garbage_collection
from napari_esure.networks.parallel import lock_device

EAGER_STEPS = 3  # before the capture; they choose the kernels and allocate the libraries' workspaces
# A graph is captured only if at least this many steps are left. On an H100 a capture costs 0.13 s and saves 18 ms a
# step, so it breaks even after about 7 steps. The margin beyond that is a judgement: it repays the cost twice over.
MIN_STEPS_LEFT = 20
# Python does not wait for a replay, so it could run far ahead of the card. A queue of this length keeps the card busy,
# while the measured time stays true and a request to stop takes effect soon.
MAX_QUEUED_STEPS = 2


class GraphedStep:
    """A training step that is taken eagerly at first, and then as a graph if enough steps remain to repay a capture.

    Parameters
    ----------
    step : callable
        A function that takes one step. All that changes between steps must be in tensors on the device.
    generator : torch.Generator
        The generator, on the card, from which the step draws all its random numbers.
    """

    def __init__(self, step: Callable[[], None], generator: torch.Generator) -> None:
        self._step = step
        self._generator = generator
        self._device = generator.device
        self._stream = torch.cuda.Stream(self._device)
        self._eager_steps = 0
        self._has_tried_capture = False
        self._graph: torch.cuda.CUDAGraph | None = None
        self._queued: deque[torch.cuda.Event] = deque()

    @staticmethod
    def suits(device: torch.device) -> bool:
        """Return whether a device can replay graphs."""
        return device.type == "cuda"

    def take(self, steps_left: float) -> Notice | None:
        """Take one step, of about `steps_left` that remain.

        Return a notice for the user if a capture failed during this call. All later steps are then eager.
        """
        notice = None
        with torch.cuda.device(self._device):
            is_warmed_up = self._eager_steps >= EAGER_STEPS
            if not self._has_tried_capture and is_warmed_up and steps_left >= MIN_STEPS_LEFT:
                self._has_tried_capture = True
                notice = self._capture()
            if self._graph is None:
                self._take_eagerly()
            else:
                self._replay(self._graph)
        return notice

    def _take_eagerly(self) -> None:
        """Take a step without a graph, on the stream that a capture would use."""
        main_stream = torch.cuda.current_stream()
        self._stream.wait_stream(main_stream)
        with torch.cuda.stream(self._stream):
            self._step()
        main_stream.wait_stream(self._stream)
        self._eager_steps += 1

    def _capture(self) -> Notice | None:
        """Record the step's kernels without running them, and return a notice if that fails."""
        generators = [self._generator, torch.cuda.default_generators[torch.cuda.current_device()]]
        states = [generator.clone_state() for generator in generators]
        graph = torch.cuda.CUDAGraph()
        try:
            graph.register_generator_state(self._generator)
            with (
                lock_device(self._device),  # keeps other threads from restoring images on the card meanwhile
                no_garbage_collection(),  # freeing an older graph during the capture would make the capture fail
                # If a capture fails, torch leaves the capture's stream as the current one. This context switches back.
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._step()
        except RuntimeError as error:
            # A failed capture leaves the generators unusable, so they get back the states that they had before it.
            for generator, state in zip(generators, states, strict=True):
                generator.graphsafe_set_state(state)
            return Notice(f"Training goes on without a CUDA graph, and so more slowly: {describe_error(error)}.")
        self._graph = graph
        return None

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """Queue one step on the card, after waiting for the oldest if the queue is full."""
        if len(self._queued) == MAX_QUEUED_STEPS:
            self._queued.popleft().synchronize()
        graph.replay()
        self._queued.append(torch.cuda.current_stream().record_event())
