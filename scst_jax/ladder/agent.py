"""The ladder on a trained PPO run."""

import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from scst_jax.agents import PPO, PPOState
from scst_jax.agents.fresh_actor import FreshActor, actor_probability, with_actor
from scst_jax.envs import RouteControl
from scst_jax.envs.config import ConfigError, Range, override, require, validate
from scst_jax.runner.execution import Execution
from scst_jax.runner.forks import Arm, fork
from scst_jax.runner.rollouts import rollout
from scst_jax.runner.run import Run

from .measurements import Steps, measure
from .rungs import AVOIDING, PHASES, REMEDY, VISITING, Rules, Verdict, climb

Info = dict[str, Array]
EVALUATIONS = 8
"""In each phase. The first one counts as early."""


class Labels(NamedTuple):
    features: Callable[[Info], Any]
    branch: Callable[[Info], Any]
    error: Callable[[Info, Array], Any]

    def of_step(self, info: Info, control: Array) -> tuple[Any, ...]:
        return (
            self.branch(info),
            self.features(info),
            self.error(info, control),
            self.error(info, 0 * control),
        )


def diagnose_agent(
    run: Run,
    *,
    features: Callable[[Info], Any],
    branch: Callable[[Info], Any],
    error: Callable[[Info, Array], Any],
    avoided: int = 1,
    preferred: int = 0,
    layer: str | None = None,
    steps: int | None = None,
    exposure: float = 0.02,
    release: float = 0.1,
    remedy: Mapping[str, Any] | None = None,
    episodes: int = 4_096,
    rules: Rules = Rules(),  # noqa: B008
    **execution: Any,
) -> Verdict:
    """Test whether a run avoids a route because of a superposition trap. The run is left unchanged.

    Each seed is trained again from its initial weights, with its routes pinned so that `avoided` is rare, and
    so that it is common. Then a fresh actor takes over the routes. See docs/ladder.md.

    Args:
        run: A finished PPO run with one learner, `RouteControl` actions, and preferably five seeds or more.
        features: From one step's `env.info`, each feature's value, and zero if it is inactive.
        branch: From the same, the route that the step's control belongs to.
        error: From the same and the control vector, the control error.
        avoided: The route that the agent is suspected of avoiding.
        preferred: The route that it takes instead.
        layer: Where to measure the features' effects. The default is the mean control.
        steps: For each of the three phases. The default is the run's own budget.
        exposure: The probability of the rare route while pinned, before any visitation floor.
        release: Its probability when the actor takes over. The perturbation sets it to this again.
        remedy: An arm, as for `fork`, to test as the intervention. The default is the common exposure.
        episodes: For each measurement of each seed.
        rules: The tolerances.
        **execution: The fields of `Execution`.
    """
    ppo = run.learner
    if not (isinstance(ppo, PPO) and isinstance(space := ppo.env.action_space, RouteControl)):
        raise ConfigError("diagnose_agent needs a PPO run on an environment with RouteControl actions.")
    if avoided == preferred or not {avoided, preferred} <= set(range(space.routes)):
        raise ConfigError(f"avoided and preferred must be different routes, from 0 to {space.routes - 1}.")
    for name, value in {"exposure": exposure, "release": release}.items():
        require(name, value, Annotated[float, Range(1e-6, 0.5)])
    if callable(ppo.learning_rate):
        raise ConfigError("The run's learning-rate schedule may be spent. Fork it to a constant rate first.")
    if len(run.coords.get("seed", ())) < 2:
        raise ConfigError("diagnose_agent needs a run with at least two seeds, and preferably five.")
    validate(rules)
    Execution.of(execution)  # `out`, for one, would reach all three forks.
    run = run.sel({name: labels[0] for name, labels in run.coords.items() if name != "seed"})
    read = functools.partial(_read, Labels(features, branch, error), (preferred, avoided), layer)
    read(
        run.sel(seed=run.coords["seed"][:1]), 16
    )  # Mistakes in the three functions show before any training.

    def pinned(given: Any, exposure: float, release: float) -> dict[str, Any]:
        arm = Arm.read(REMEDY, given)
        network = FreshActor(override(ppo, arm.changes).network, preferred, avoided, exposure)

        def edit(state: PPOState) -> PPOState:
            # A trapped code is often a local optimum even under the other exposure, so both begin again.
            return _with_actor(release, arm.edit, ppo.init(state.key))

        return arm.changes | {"network": network, "interventions": arm.interventions, "state": edit}

    arms = {AVOIDING: pinned({}, exposure, release), VISITING: pinned({}, 1 - exposure, 1 - release)}
    arms |= {} if remedy is None else {REMEDY: pinned(remedy, exposure, release)}
    budget = run.plan.grid.steps[-1] - run.plan.grid.first_step if steps is None else steps
    go_on: Callable[..., Run] = functools.partial(
        fork, steps=budget, evaluations=EVALUATIONS, metrics={"actor": _actor}, **execution
    )
    exposed = go_on(run, arms)
    start = exposed.metrics["actor"].isel(step=0, drop=True).reset_coords(drop=True)

    def measured(phase: Run) -> xr.Dataset:
        actor = phase.metrics["actor"].reset_coords(drop=True)
        return read(phase, episodes).assign(
            early=actor.isel(step=0, drop=True), end=actor.isel(step=-1, drop=True)
        )

    def judge(*phases: xr.Dataset) -> Verdict:
        together = xr.concat(phases, xr.DataArray(list(PHASES[: len(phases)]), dims="phase"), join="outer")
        return climb(together.assign(start=start), rules)

    if (verdict := judge(first := measured(exposed))).outcome is not None:
        return verdict
    released = go_on(exposed, {"free": {"network.pinned": 0.0}}).sel(arm="free")
    perturbed = go_on(
        released.sel(parent_arm=AVOIDING), {AVOIDING: functools.partial(_with_actor, release, None)}
    )
    return judge(first, measured(released).rename(parent_arm="arm"), measured(perturbed))


def _with_actor(probability: float, edit: Callable[[Any], Any] | None, state: PPOState) -> PPOState:
    state = state if edit is None else edit(state)
    return state._replace(params=with_actor(state.params, probability))


def _actor(ppo: PPO, state: PPOState, key: PRNGKeyArray) -> Array:
    return actor_probability(state.params)


def _read(labels: Labels, routes: tuple[int, int], layer: str | None, run: Run, episodes: int) -> xr.Dataset:
    """The measurements of each seed of each arm."""

    def steps(data: xr.Dataset, route: int | None) -> Steps:
        rows = data["valid"].values & ~data["observation.routing"].values
        info = {str(name)[5:]: x.values[rows] for name, x in data.items() if str(name).startswith("info.")}
        branch, values, error, idle = map(
            np.asarray, jax.vmap(labels.of_step)(info, data["action.control"].values[rows])
        )
        if (values.ndim, branch.ndim, error.ndim) != (2, 1, 1):
            raise ConfigError(
                "For one step, `features` must give a vector, and `branch` and `error` scalars."
            )
        if rows.any() and route is not None and route not in branch:
            raise ConfigError(f"`branch` never gave {route} in episodes whose first route was forced to it.")
        response = data[layer or "action.control"].values[rows].reshape(len(values), -1)
        kept = slice(None) if route is None else branch == route
        return Steps(*(np.asarray(each[kept], float) for each in (values, response, error, idle)))

    def one(lane: Run) -> xr.Dataset:
        if lane.failures:
            return xr.Dataset()
        conditions = [None, *routes]
        played = [
            rollout(lane, episodes, record=layer or (), force=each, actions="mean") for each in conditions
        ]
        own, on_preferred, on_avoided = (float(data["return"].mean()) for data in played)
        return measure(*map(steps, played, conditions)).assign(
            {"return": own, "gap": on_avoided - on_preferred}
        )

    def along(run: Run) -> xr.Dataset:
        for name, each in list(run.coords.items())[:1]:
            parts = [along(run.sel({name: label})) for label in each]
            return xr.concat(parts, xr.DataArray(each, dims=name), data_vars="all")
        return one(run)

    return along(run)
