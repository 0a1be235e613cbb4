"""The recipe at its full size, on one CUDA device.

The networks of a run train at the same time, each on its own stream. A whole step, from making the batch to updating
the weights, is one CUDA graph, since launching its many small kernels one by one would leave the device idle.
"""

import time
from collections import deque
from pathlib import Path

import torch

from warm_start.banks import SceneBanks, SceneWorkers
from warm_start.recipe import RUNS, Run, make_trainers
from warm_start.scenes.maker import KINDS
from warm_start.synthesis.sources import make_sources
from warm_start.training.trainer import Step, Trainer

WORKER_COUNT = 15  # processes that make scenes; a sixteenth core feeds the GPU
TABLE_ROWS = 4096
MAX_QUEUED_STEPS = 3  # on each stream; enough to keep it busy, and few enough that the schedule stays on time
MAX_SCENES_AT_START = 10_000  # that are copied to the device before a run's first step
MAX_SCENES_PER_STEP = 2  # that are copied between two steps
SAVES_PER_RUN = 10


class GraphedTrainer:
    """Captures each kind of a trainer's steps as a CUDA graph, and replays them on a stream of its own."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.stream = torch.cuda.Stream()
        self.queued: deque[torch.cuda.Event] = deque()
        self.graphs: dict[Step, torch.cuda.CUDAGraph] = {}
        pool = torch.cuda.graph_pool_handle()
        for step in trainer.list_steps():
            # An eager step first makes the FFT plans and the optimiser's state. The learning rate is still 0.
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                trainer.take_step(step)
            self.graphs[step] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graphs[step], pool, self.stream):
                trainer.take_step(step)
        trainer.loss_sum.zero_()

    def queue_step(self, progress: float) -> None:
        """Queue a step, if the stream has room."""
        while self.queued and self.queued[0].query():
            self.queued.popleft()
        if len(self.queued) >= MAX_QUEUED_STEPS:
            return
        step = self.trainer.choose_step(progress)
        with torch.cuda.stream(self.stream):
            self.trainer.advance_schedule(progress)
            self.graphs[step].replay()
            self.queued.append(self.stream.record_event())


def train_on_gpu(folder: Path, seed: int) -> None:
    """Carry out every run on the weights in `folder`."""
    capacities = {name: kind.capacity for name, kind in KINDS.items()}
    workers = SceneWorkers(capacities, WORKER_COUNT, seed)
    banks = SceneBanks(capacities, torch.device("cuda"))
    torch.manual_seed(seed)
    for number, run in enumerate(RUNS):
        _carry_out(run, folder, banks, workers, table_seed=seed + number)


def _carry_out(run: Run, folder: Path, banks: SceneBanks, workers: SceneWorkers, table_seed: int) -> None:
    deadline = time.perf_counter() + run.seconds
    trainers = make_trainers(run, folder, make_sources(banks, TABLE_ROWS, table_seed))
    graphed_trainers = [GraphedTrainer(trainer) for trainer in trainers.values()]
    copy_stream = torch.cuda.Stream()
    workers.deliver(banks, MAX_SCENES_AT_START)
    torch.cuda.synchronize()

    start = time.perf_counter()
    duration = deadline - start
    if duration <= 0:
        raise TimeoutError(f"Setting up took all {run.seconds:g} seconds of the run. Lengthen it in recipe.py.")
    print(f"Training for {duration:.0f} s. Scenes so far: {banks.received}", flush=True)
    last_save = start
    fraction = 0.0
    while fraction < 1:
        fraction = min((time.perf_counter() - start) / duration, 1)
        for graphed in graphed_trainers:
            graphed.queue_step(run.interpolate_progress(fraction))
        with torch.cuda.stream(copy_stream):
            workers.deliver(banks, MAX_SCENES_PER_STEP)
        if fraction == 1 or time.perf_counter() - last_save > duration / SAVES_PER_RUN:
            torch.cuda.synchronize()
            for path, trainer in trainers.items():
                trainer.save(path)
            torch.cuda.synchronize()
            last_save = time.perf_counter()
