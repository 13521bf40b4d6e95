"""Labelled data out of trained agents."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import PyTree
from rich.filesize import decimal

from scst_jax.agents import episodes as playing
from scst_jax.agents.learner import Actions, Agent, Stream
from scst_jax.agents.parameters import leaves_by_path
from scst_jax.envs.batch import nbytes
from scst_jax.envs.config import ConfigError, Count, Natural, require, unknown
from scst_jax.envs.spaces import Box, Discrete, RouteAction, RouteControl, Space

from .blocks import Block, Group, Task, make_groups, map_blocks
from .execution import Execution, host_budget
from .layout import Arrays, Layout, pack
from .plan import strengthen
from .run import Run


def rollout(
    run: Run,
    episodes: int = 25,
    *,
    record: Sequence[str] = (),
    force: Any = None,
    force_steps: int | None = 1,
    actions: Actions = "sample",
    draw: int = 0,
    **execution: Any,
) -> xr.Dataset:
    """Play whole episodes with each seed's latest policy, from the environment's own starts.

    Args:
        run: A run, or a selection of one.
        episodes: How many for each seed.
        record: Layers whose activations to keep, such as `"encoder"`.
        force: An action that replaces the agent's. With routes, an integer forces the route alone.
        force_steps: For how many of an episode's first steps, or None for all of them.
        actions: `"sample"`, `"mean"` (sample discrete actions only) or `"greedy"`.
        draw: Another number gives other episodes. Otherwise one seed meets the same starts and noise in every
            arm and call, so forced and free episodes are paired.
        **execution: The fields of `Execution`.

    Returns:
        A dataset over (the run's dimensions, episode, time): `observation`, `action`, `reward`, `terminated`,
        `truncated`, `info.NAME`, each recorded layer, and `valid`. A dict's parts are named like
        `observation.NAME`. After an episode's end `valid` is false, floats are NaN and the rest is zero.
        `return` and `length` are per episode.
    """
    record = (record,) if isinstance(record, str) else tuple(record)
    require("episodes", episodes, Count)
    require("force_steps", force_steps, Count | None)
    require("actions", actions, Actions)
    require("draw", draw, Natural)
    groups, read = make_groups(run.plan, run.lanes), run.arrays()
    allowance = host_budget() // (2 * len(run.lanes))
    steering = {}
    for group in groups:
        agent = group.variant.learner
        if not isinstance(agent, Agent):
            raise ConfigError(f"A {type(agent).__name__} does not act in an environment.")
        forced = None if force is None else _checked_action(force, agent.env.action_space)
        steering[id(group)] = strengthen((np.uint32(draw), forced, np.int32(force_steps or 2**31 - 1)))  # type: ignore[type-var]

    def tasks(group: Group) -> dict[str, Task]:
        layout, shared = group.variant.layout, steering[id(group)]
        seed = np.uint32(0)
        position = jax.eval_shape(
            lambda agent: _begin(agent, seed, (), shared, episodes), group.variant.strong
        )
        static = layout, episodes, record, actions
        return {
            "begin": Task(_begin, (episodes,), (), shared),
            "play": Task(_play, static, (layout.packed, position), shared),
        }

    def job(block: Block) -> list[Arrays]:
        shared, arrays = steering[id(block.group)], block.stack(list(map(read, block.lanes)))
        position, segments = block("begin", (), shared), []
        for count in itertools.count(1):
            position, segment = block("play", (arrays, position), shared)
            segments.append(block.unstack(segment))
            if count * nbytes(segments[-1][0]) > allowance:
                raise ConfigError(
                    f"These rollouts need more than {decimal(allowance)} for each of {len(run.lanes)} seeds. "
                    "Ask for fewer episodes or layers, or take some seeds at a time with run.sel(...)."
                )
            if not np.any(position["running"]):
                break
        return [_join(parts) for parts in zip(*segments, strict=True)]

    data = run.labelled(map_blocks(groups, tasks, job, Execution.of(execution)), ("episode", "time"))
    if run.failures:
        data["valid"] &= run.status["failed_step"] == 0
        data["reward"] = data["reward"].where(data["valid"])
    totals = {"return": data["reward"].sum("time", min_count=1), "length": data["valid"].sum("time")}
    return data.assign(totals).assign_coords(episode=range(episodes), time=range(data.sizes["time"]))


def _checked_action(action: Any, space: Space) -> PyTree:
    if isinstance(space, RouteControl):
        if not isinstance(action, RouteAction):
            return _checked_action(action, Discrete(space.routes))
        route = _checked_action(action.route, Discrete(space.routes))
        return RouteAction(route, _checked_action(action.control, Box(space.controls)))
    array = np.asarray(action)
    if isinstance(space, Discrete):
        if array.shape != () or array.dtype.kind not in "iu" or not 0 <= array < space.size:
            raise ConfigError(f"force is {action!r}, but must be a whole number from 0 to {space.size - 1}.")
    elif (
        array.shape not in ((), (space.size,))
        or array.dtype.kind not in "iuf"
        or not np.isfinite(array).all()
    ):
        raise ConfigError(f"force is {action!r}, but must be {space.size} finite number(s).")
    return array


def _first_position(agent: Agent, seed: Any, draw: Any, episodes: int) -> playing.Position:
    return playing.begin(agent, Stream.ROLLOUT.key(jax.random.key(seed), draw), episodes)


def _begin(agent: Agent, seed: Any, _: Any, shared: Any, episodes: int) -> Arrays:
    return pack(_first_position(agent, seed, shared[0], episodes))


def _play(
    agent: Agent,
    seed: Any,
    own: Any,
    shared: Any,
    layout: Layout,
    episodes: int,
    record: tuple[str, ...],
    actions: Actions,
) -> tuple[Arrays, Arrays]:
    (arrays, position), (draw, forced, force_steps) = own, shared
    state = layout.unpack(arrays)
    position = Layout.like(jax.eval_shape(lambda: _first_position(agent, seed, draw, episodes))).unpack(
        position
    )

    def keep(now: playing.Moment) -> Arrays:
        before = now.before
        kept = {
            "observation": before.observation,
            "info": jax.vmap(agent.env.info)(before.state),
            "valid": before.running,
        }
        kept |= {name: value for name, value in now._asdict().items() if name != "before"}
        kept = {path.replace("/", "."): leaf for path, leaf in leaves_by_path(kept).items()}
        layers = agent.activations(state, before.carry, before.observation) if record else {}
        for name in record:
            if name not in layers:
                raise unknown("layer", name, layers)
            kept[f"layer.{name}" if name in kept else name] = layers[name]
        return kept

    steer = None if forced is None else playing.force(forced, force_steps)
    position, segment = playing.play(agent, state, position, keep, actions, steer)
    return pack(position), segment


def _join(segments: Sequence[Arrays]) -> Arrays:
    """One lane's segments as (episode, time, ...) arrays, blank after each episode's end."""
    joined = jax.tree.map(lambda *parts: np.concatenate(parts).swapaxes(0, 1), *segments)
    valid = joined["valid"].copy()
    for array in joined.values():
        array[~valid] = np.nan if array.dtype.kind == "f" else 0
    return {name: array[:, : valid.any(0).sum()] for name, array in joined.items()}
