"""Training through a CUDA graph, with a stand-in for the card that replays the operations that it has recorded."""

from contextlib import contextmanager, nullcontext
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch._dynamo  # dispatch modes load this, and its triton crashes if Mesa has loaded another LLVM first
from scenes import blobs, coloured, white
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import napari_esure as ne
from napari_esure.events import Notice, run_task
from napari_esure.optimisation import cuda_graph
from napari_esure.training.fit import Fit, TrainingSource

CLEAN = 100 * blobs((64, 64), width=6) + 50
KINDS = {
    "coloured": CLEAN + 10 * coloured(CLEAN.shape, 0.8),
    "counted stack": np.random.default_rng(0).poisson(np.stack([CLEAN / 50] * 4)),
}


class Graph(TorchDispatchMode):
    """As on a card, capturing changes no tensor that was there before, and a replay runs none of the step's Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.changed, self.replays = [], [], 0

    def register_generator_state(self, generator):
        self.generator, self.state = generator, generator.get_state()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert "_local_scalar" not in operation.name(), "a value is read back"
        if operation._schema.is_mutable:
            self.changed += [(tensor, tensor.clone()) for tensor in tree_leaves(args[0])]
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @contextmanager
    def capturing(self):
        with self:
            yield
        for tensor, before in reversed(self.changed):
            tensor.detach().copy_(before)
        self.generator.set_state(self.state)

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        now = {}

        def renewed(given):
            return now.get(id(given), given)

        for operation, *given, recorded in self.calls:
            args, kwargs = tree_map(renewed, given)
            results = zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True)
            now |= {id(old): new for old, new in results if isinstance(old, torch.Tensor)}


@pytest.fixture
def card(monkeypatch):
    """Makes the processor pass for a card, and returns its `torch.cuda`."""
    cuda = MagicMock(stream=nullcontext, device=nullcontext, graph=lambda graph, **_: graph.capturing())
    cuda.CUDAGraph.return_value = Graph()
    monkeypatch.setattr(cuda_graph, "torch", MagicMock(cuda=cuda))
    monkeypatch.setattr(cuda_graph, "MIN_STEPS_LEFT", 3)
    monkeypatch.setattr(cuda_graph.GraphedStep, "suits", lambda device: True)
    return cuda


def train(image, steps=12):
    fit, events = Fit([TrainingSource(ne.Stack(image, "ZYX"[-image.ndim :]))], ne.Settings(steps=steps, batch=2)), []
    weights = run_task(fit.run(), events.append).model.state_dict()
    return weights, [event.text for event in events if isinstance(event, Notice) and "graph" in event.text]


@pytest.mark.parametrize("kind", KINDS)
def test_replaying_a_step_trains_as_taking_it_does(request, kind):
    eager, _ = train(KINDS[kind])
    graph = request.getfixturevalue("card").CUDAGraph()
    replayed, notices = train(KINDS[kind])
    assert (graph.replays, notices) == (12 - cuda_graph.EAGER_STEPS, [])
    torch.testing.assert_close(replayed, eager, atol=1e-6, rtol=0)


def test_a_short_run_is_not_captured(card):
    train(white(CLEAN, 10), steps=5)
    assert not card.CUDAGraph.called


def test_a_failed_capture_is_told_once_and_training_goes_on(request, monkeypatch):
    class Generator(torch.Generator):
        def graphsafe_set_state(self, state):  # which only a card's has
            self.set_state(state.get_state())

    eager, _ = train(white(CLEAN, 10))
    monkeypatch.setattr(torch, "Generator", Generator)
    request.getfixturevalue("card").graph = MagicMock(side_effect=RuntimeError("operation not permitted"))
    weights, (notice,) = train(white(CLEAN, 10))
    assert "without a CUDA graph" in notice
    torch.testing.assert_close(weights, eager, atol=0, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_a_card_captures_the_step(monkeypatch, kind):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    ne.train(KINDS[kind], axes="ZYX"[-KINDS[kind].ndim :], steps=40, device="cuda")
    assert len(replays) == 40 - cuda_graph.EAGER_STEPS


def test_a_timed_run_is_captured_once_it_proves_long_enough(card):
    steps = []
    graphed = cuda_graph.GraphedStep(lambda: steps.append(1), MagicMock())
    card.CUDAGraph.return_value = graph = MagicMock()
    for steps_left in (0, 1, 1, 2, 2, 50, 49):  # the card's start made the first steps slow
        graphed.take(steps_left)
    assert (len(steps), graph.replay.call_count) == (6, 2)
