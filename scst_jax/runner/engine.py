"""Compiled chunks under a host loop: threads train blocks, and the calling thread reports and saves."""

import contextlib
import functools
import queue
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from scst_jax.agents.learner import Learner
from scst_jax.envs.batch import nbytes

from . import hosts
from .blocks import Block, Group, Task, make_groups, prepare, running
from .checkpoints import History, Snapshot
from .execution import Execution
from .layout import Arrays, Layout, initial_state, pack
from .loop import Measures, Tally, advance, empty_tally, metric_names
from .plan import Plan
from .progress import ProgressBar
from .signals import StopRequest
from .store import Store

CHUNK_SECONDS = 0.3, 2.0
"""The least and the most that a compiled call aims to last, and so how soon an interrupt is seen."""
SCRATCH_BYTES_PER_SECOND = 40e6
"""A CPU maps each call's scratch memory anew. At this rate that takes about 3% of its time."""
ROWS = 64
"""The most evaluations in one chunk."""
SAVED_BYTES_PER_SECOND = 25e6
"""The most that a block saves, on average. One with a large replay would otherwise do little else."""


class Outcome(NamedTuple):
    compile_seconds: float
    train_seconds: float
    stopped_by: int | None
    """The signal that ended training early."""
    block_size: int


def start(learner: Learner, seed: Any, *_: Any) -> Arrays:
    return pack(initial_state(learner, seed))


def _train(learner: Learner, seed: Any, own: Any, shared: Any, layout: Layout, measures: Measures) -> Any:
    (arrays, tally), (first, last, marks) = own, shared
    state, tally, rows = advance(
        learner, jax.random.key(seed), layout.unpack(arrays), tally, first, last, marks, measures
    )
    return (pack(state), tally), rows


def unfinished(plan: Plan, store: Store) -> list[int]:
    def done(history: History | None) -> bool:
        return history is not None and history.step >= plan.grid.steps[-1]

    return [lane for lane in plan.grid.lanes if not done(store.history(lane))]


def execute(plan: Plan, store: Store, execution: Execution) -> Outcome:
    """Train every lane to the plan's last step, or until a signal, leaving its snapshot in `store`."""
    lanes = hosts.share(unfinished(plan, store))
    hosts.meet()  # Every process must have seen the same checkpoints.
    begun = {lane: store.history(lane) for lane in lanes}
    groups = make_groups(plan, lanes, lambda lane: (plan.variant(lane).first_update, _updates(begun[lane])))
    remaining = sum(plan.grid.steps[-1] - (history.step if history else 0) for history in begun.values())

    stop, before = StopRequest(), time.perf_counter()
    with ProgressBar(execution.progress if groups else False, remaining) as bar:
        trainer = _Trainer(plan, store, execution, bar, stop)
        workers = prepare(groups, trainer.tasks, execution)
        compiled = time.perf_counter()
        bar.begin()
        with stop:
            trainer.run(groups, workers)
            store.synchronize()  # A process that died while it waited would take the others with it.
    seconds = compiled - before, time.perf_counter() - compiled
    # What is left unfinished without a signal was another process's work, and that process had one.
    stopped_by = stop.received or (signal.SIGTERM if unfinished(plan, store) else None)
    return Outcome(*seconds, stopped_by, max((group.size for group in groups), default=0))


def _updates(history: History | None) -> int | None:
    return None if history is None else history.updates


class _Trainer:
    def __init__(self, plan: Plan, store: Store, execution: Execution, bar: ProgressBar, stop: StopRequest):
        self.plan, self.store, self.execution, self.bar = plan, store, execution, bar
        self.stop = stop
        self.period = execution.checkpoint_every if store.folder else None
        self.names: dict[int, tuple[str, ...]] = {}
        self.tallies: dict[int, Tally] = {}
        self.paces: dict[int, int] = {}
        # Work for the calling thread. Bounded, so that snapshots cannot pile up behind a slow disk.
        self.requests: queue.Queue[Callable[[], Any]] = queue.Queue(4 * execution.workers)

    def tasks(self, group: Group) -> dict[str, Task]:
        layout, measures = group.variant.layout, self.plan.measures
        trained, evaluated = metric_names(group.variant.strong, layout.state, measures)
        shapes = jax.eval_shape(lambda: empty_tally(len(trained)))
        self.names[id(group)] = (*trained, *evaluated)
        self.tallies[id(group)] = tally = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        bounds = np.int32(0), np.int32(0), np.zeros(ROWS, np.int32)
        tasks = {"train": Task(_train, (layout, measures), (layout.packed, tally), bounds, donate=True)}
        return tasks if self.store.history(group.lanes[0]) else tasks | {"start": Task(start)}

    def run(self, groups: list[Group], workers: int) -> None:
        """Serve the workers until they are done. After an error they still hand in their progress."""
        errors: list[BaseException] = []
        saved_at = time.monotonic()
        with running(groups, self.train, workers, self.execution) as futures:
            waiting = futures[::-1]
            while waiting or not self.requests.empty():
                try:
                    if waiting and waiting[-1].done():
                        waiting.pop().result()
                        continue
                    with contextlib.suppress(queue.Empty):
                        self.requests.get(timeout=0.01)()
                    if (
                        self.period is not None
                        and not errors
                        and time.monotonic() - saved_at >= self.period / 2
                    ):
                        self.store.flush()
                        saved_at = time.monotonic()
                except BaseException as error:
                    errors.append(error)
                    self.stop.set()
        if self.period is not None:
            self.store.flush()
        if errors:
            raise errors[0]

    def tally(self, group: int, history: History) -> Tally:
        """A fork begins with an empty one, which remembers whether its parent had failed."""
        empty = (*self.tallies[group][:2], np.int32(history.failed_step > 0))
        return Tally(*history.tally or empty)

    def train(self, block: Block) -> None:
        if self.stop.is_set():
            return
        group, plan = id(block.group), self.plan
        earlier = [self.store.history(lane) for lane in block.lanes]
        histories = [history or History(0, 0, 0) for history in earlier]
        arrays = (
            block.stack([self.store.arrays(lane) for lane in block.lanes]) if earlier[0] else block("start")
        )
        own = arrays, block.stack([self.tally(group, history) for history in histories])
        rows = [list(history.rows) for history in histories]
        updates, marks = histories[0].updates, plan.marks(block.lanes[0])
        least_wait = nbytes(arrays) / SAVED_BYTES_PER_SECOND
        scratch = block.group.scratch_bytes * self.execution.on_cpu
        aim = np.clip(scratch / SCRATCH_BYTES_PER_SECOND, *CHUNK_SECONDS)
        saved_at, over = time.monotonic(), False

        while not over:
            done = len(rows[0])
            upcoming = np.pad(marks[done : done + ROWS], (0, ROWS), "edge")[:ROWS].astype(np.int32)
            last = min(updates + self.paces.get(group, 1), int(upcoming[-1]))
            began = time.monotonic()
            own, written = block("train", own, (np.int32(updates), np.int32(last), upcoming))
            count = np.searchsorted(marks, last, "right") - done
            new = [each[:count] for each in block.unstack(written)]
            now = time.monotonic()
            if last - updates == self.paces.get(group, 1) or now - began > aim:
                self.paces[group] = max(1, int((last - updates) * min(8, aim / (now - began + 1e-9))))
            steps = plan.step(block.lanes[0], last) - plan.step(block.lanes[0], updates)
            self.requests.put(functools.partial(self.report, block, steps, done, new))
            for lane_rows, more in zip(rows, new, strict=True):
                lane_rows.extend(more)
            updates = last
            over = updates == marks[-1] or self.stop.is_set()
            if over or (self.period is not None and now - saved_at >= max(self.period, least_wait)):
                saved_at = now
                for lane, before, lane_rows, (arrays, tally) in zip(
                    block.lanes, histories, rows, block.unstack(own), strict=True
                ):
                    failed_step = before.failed_step or (
                        tally.failed_at and plan.step(lane, int(tally.failed_at))
                    )
                    names = self.names[group]
                    table = np.array(lane_rows, np.float32).reshape(-1, len(names))
                    history = History(
                        updates, plan.step(lane, updates), int(failed_step), names, table, tally
                    )
                    self.requests.put(functools.partial(self.store.put, lane, Snapshot(history, arrays)))

    def report(self, block: Block, steps: int, done: int, rows: list[np.ndarray]) -> None:
        self.bar.advance(steps * len(block.lanes))
        if self.execution.callback is None:
            return
        for lane, lane_rows in zip(block.lanes, rows, strict=True):
            for step, row in zip(self.plan.grid.steps[done:], lane_rows.tolist(), strict=False):
                metrics = dict(zip(self.names[id(block.group)], row, strict=True))
                self.execution.callback(self.plan.grid.labels(lane) | {"step": step} | metrics)
