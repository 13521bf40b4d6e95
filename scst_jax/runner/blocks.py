"""Blocks of lanes: grouping them by program, fitting them in memory, and running them side by side.

On a CPU a block is one lane, and every core runs the same unbatched program. That stays in cache, beats one
wide `vmap`, and makes a seed's result independent of its neighbours. On an accelerator a block is vmapped.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import queue
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from rich.filesize import decimal

from scst_jax.envs.batch import nbytes
from scst_jax.envs.config import ConfigError

from .execution import Execution, host_budget, in_callers_precision
from .plan import Plan, Variant

CPU_COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # Halves the time of tanh where AVX-512 exists.
    "xla_backend_optimization_level": 2,  # As fast as 3, and compiles in two thirds of the time.
    # Each core has its own seed, so splitting small operations among threads only adds waiting.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}

HOST_COPIES = 2
"""Of a block's state: its snapshot, and what a save or a load holds beside that."""


def compiler_options(platform: str) -> dict[str, Any] | None:
    return CPU_COMPILER_OPTIONS if platform == "cpu" else None


class Task(NamedTuple):
    """A function of one lane, `function(learner, seed, own, shared, *static)`, and its arguments' shapes."""

    function: Callable[..., Any]
    static: tuple[Hashable, ...] = ()
    own: PyTree = ()
    """What differs between lanes."""
    shared: PyTree = ()
    donate: bool = False


@functools.lru_cache(maxsize=256)
def _jitted(
    function: Callable[..., Any],
    static: tuple[Any, ...],
    varying: tuple[bool, ...] | None,
    donate: bool,
    platform: str,
) -> Any:
    def block(learner: Any, seeds: Any, own: PyTree, shared: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(learner)

        def lane(leaves: list[Any], seed: Any, own: PyTree) -> PyTree:
            return function(jax.tree.unflatten(structure, leaves), seed, own, shared, *static)

        if varying is None:
            return lane(leaves, seeds, own)
        return jax.vmap(lane, ([0 if flag else None for flag in varying], 0, 0))(leaves, seeds, own)

    block.__name__ = function.__name__.strip("_")
    return jax.jit(block, donate_argnums=(2,) * donate, compiler_options=compiler_options(platform))


@dataclasses.dataclass
class Group:
    """Lanes that share their programs, which are compiled for blocks of `size` lanes."""

    plan: Plan
    lanes: list[int]
    size: int = 1
    programs: dict[tuple[str, Any], Future[Any]] = dataclasses.field(default_factory=dict)
    scratch_bytes: int = 0
    """The most that one call of a program needs beside its arguments and results."""

    @property
    def variant(self) -> Variant:
        return self.plan.variant(self.lanes[0])

    @functools.cached_property
    def state_bytes(self) -> int:
        """Of one lane."""
        return nbytes(self.variant.layout.packed)

    @functools.cached_property
    def varying(self) -> tuple[bool, ...]:
        """Which of the learner's leaves get a batch axis: every scalar, and any array that differs."""
        learners = [
            jax.tree.leaves(each.strong) for each in dict.fromkeys(map(self.plan.variant, self.lanes))
        ]
        return tuple(
            first.ndim == 0 or not all(np.array_equal(first, other) for other in others)
            for first, *others in zip(*learners, strict=True)
        )

    def lower(self, task: Task, device: Any) -> Any:
        def shapes(tree: PyTree, batched: bool) -> PyTree:
            lead, placed = (
                (self.size,) * (batched and self.size > 1),
                jax.sharding.SingleDeviceSharding(device),
            )
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype, sharding=placed), tree
            )

        leaves, structure = jax.tree.flatten(self.variant.strong)
        learner = jax.tree.unflatten(structure, map(shapes, leaves, self.varying))
        varying = self.varying if self.size > 1 else None
        jitted = _jitted(task.function, task.static, varying, task.donate, device.platform)
        return jitted.lower(
            learner, shapes(np.uint32(0), True), shapes(task.own, True), shapes(task.shared, False)
        )


class Block:
    """Lanes that run as one call. A short last block repeats a lane, to share the others' program."""

    def __init__(self, group: Group, lanes: list[int], device: Any):
        self.group, self.lanes, self._device = group, lanes, device
        learners = [jax.tree.leaves(group.plan.variant(lane).strong) for lane in lanes]
        leaves = [
            self.stack(column) if varies else column[0]
            for varies, *column in zip(group.varying, *learners, strict=True)
        ]
        learner = jax.tree.unflatten(jax.tree.structure(group.variant.strong), leaves)
        self._fixed = jax.device_put(
            (learner, self.stack([np.uint32(group.plan.seed(n)) for n in lanes])), device
        )

    def __call__(self, task: str, own: PyTree = (), shared: PyTree = ()) -> PyTree:
        return self.group.programs[task, self._device].result()(*self._fixed, own, shared)

    def stack(self, trees: Sequence[PyTree]) -> PyTree:
        """One pytree for each lane, as the block's argument."""
        if self.group.size == 1:
            return trees[0]
        return jax.tree.map(lambda *xs: np.stack(xs), *trees, *[trees[-1]] * (self.group.size - len(trees)))

    def unstack(self, tree: PyTree) -> list[PyTree]:
        """A block's result as one pytree for each lane, copied to the host so that it survives donation."""
        tree = jax.tree.map(np.array, tree)
        if self.group.size == 1:
            return [tree]
        return [jax.tree.map(lambda x, i=index: x[i], tree) for index in range(len(self.lanes))]


def make_groups(
    plan: Plan, lanes: Iterable[int], key: Callable[[int], Hashable] = lambda _: ()
) -> list[Group]:
    """Put lanes together when their learners have one structure and `key` agrees."""
    kinds: dict[Any, int] = {}
    kind = {variant: kinds.setdefault(variant.structure, len(kinds)) for variant in plan.variants}
    members = collections.defaultdict(list)
    for lane in lanes:
        members[kind[plan.variant(lane)], key(lane)].append(lane)
    return [Group(plan, together) for together in members.values()]


def require_fit(needed: int, budget: int) -> None:
    if needed > budget:
        raise ConfigError(
            f"One seed needs about {decimal(needed)}, but {decimal(budget)} of memory is available. "
            "Shrink the learner's largest arrays (its environments, rollout or buffer), or raise `memory`."
        )


def lanes_that_fit(state_bytes: int, execution: Execution) -> int:
    """For each device, by the size of their states alone. If none does, this raises `ConfigError`."""
    if execution.on_cpu:
        limits = [((1 + HOST_COPIES) * state_bytes, execution.budget)]
    else:
        host = host_budget() // len(execution.chosen_devices)
        limits = [(state_bytes, execution.budget), (HOST_COPIES * state_bytes, host)]
    for needed, budget in limits:
        require_fit(needed, budget)
    return min(budget // max(1, needed) for needed, budget in limits)


def prepare(groups: Sequence[Group], tasks: Callable[[Group], dict[str, Task]], execution: Execution) -> int:
    """Choose each group's block size and compile its tasks. Returns how many blocks may run at once.

    The first estimate is the state's size. The compiler's own count then shrinks a block that is too big.
    """
    devices, budget = execution.chosen_devices, execution.budget
    for group in groups:
        wanted = execution.block_size or (1 if execution.on_cpu else -(-len(group.lanes) // len(devices)))
        group.size = _even(len(group.lanes), min(wanted, lanes_that_fit(group.state_bytes, execution)))

    largest, pending = 1, list(groups)
    pool = ThreadPoolExecutor(execution.workers)
    try:
        while pending:
            compiling: dict[Any, Future[Any]] = {}  # Groups that differ only in their progress compile once.
            for group, device in itertools.product(pending, devices):
                for name, task in tasks(group).items():
                    program = name, task.static, group.variant.structure, group.varying, group.size, device
                    if program not in compiling:
                        compiling[program] = pool.submit(group.lower(task, device).compile)
                    group.programs[name, device] = compiling[program]
            too_big = []
            for group in pending:
                uses = [program.result().memory_analysis() for program in group.programs.values()]
                group.scratch_bytes = max(use.temp_size_in_bytes for use in uses)
                needed = max(map(_bytes_needed, uses))
                needed += execution.on_cpu * HOST_COPIES * group.size * group.state_bytes
                if needed <= budget:
                    largest = max(largest, needed)
                    continue
                require_fit(needed if group.size == 1 else 0, budget)
                group.size = _even(len(group.lanes), max(1, group.size * budget // needed))
                too_big.append(group)
            pending = too_big
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return max(1, min(execution.workers, budget // largest)) if execution.on_cpu else len(devices)


def _even(lanes: int, most: int) -> int:
    """The size of the fewest equal blocks of at most `most` lanes."""
    return -(-lanes // -(-lanes // most))


def _bytes_needed(use: Any) -> int:
    return int(
        use.argument_size_in_bytes
        + use.temp_size_in_bytes
        + use.output_size_in_bytes
        - use.alias_size_in_bytes
    )


@contextlib.contextmanager
def running[T](
    groups: Sequence[Group], job: Callable[[Block], T], workers: int, execution: Execution
) -> Iterator[list[Future[T]]]:
    """Run `job` on every block in threads that each hold a device. Leaving waits for begun jobs alone."""
    free: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for device in itertools.islice(itertools.cycle(execution.chosen_devices), workers):
        free.put(device)

    @in_callers_precision
    def work(group: Group, lanes: list[int]) -> T:
        device = free.get()
        try:
            return job(Block(group, lanes, device))
        finally:
            free.put(device)

    pool = ThreadPoolExecutor(workers, "scst")
    try:
        yield [
            pool.submit(work, group, group.lanes[first : first + group.size])
            for group in groups
            for first in range(0, len(group.lanes), group.size)
        ]
    finally:
        pool.shutdown(cancel_futures=True)


def map_blocks[T](
    groups: Sequence[Group],
    tasks: Callable[[Group], dict[str, Task]],
    job: Callable[[Block], list[T]],
    execution: Execution,
) -> dict[int, T]:
    """Compile, then run a job that gives one result for each lane of its block."""
    workers = prepare(groups, tasks, execution)
    with running(
        groups, lambda block: zip(block.lanes, job(block), strict=True), workers, execution
    ) as futures:
        return {lane: result for future in futures for lane, result in future.result()}
