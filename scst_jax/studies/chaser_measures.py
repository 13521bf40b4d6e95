"""What the chaser study measures of one pair. A measure that the data leaves undefined is omitted."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from scst_jax import analysis
from scst_jax.agents.pair import MATCHES
from scst_jax.envs.chaser import MOVES, SIDE
from scst_jax.envs.config import ConfigError

from .chaser_recordings import Players, Recording, action_weights, behavior, without

Measures = Iterator[tuple[str, float]]
Mask = Bool[np.ndarray, "episodes time"]

TASKS = ("social", "non-social")
NETWORKS = ("trained", "untrained", "yoked", "no memory", "early")
"""Untrained networks play their own episodes. Yoked ones are the same, but watch the trained pair's."""
FEWEST_EPISODES, FEWEST_EVENTS, TRAINED_STEPS = 3, 50, 100
TARGETS = {
    "collision": (0, "collision"),
    "explorer_collision": (1, "collision"),
    "escape": (0, "escape"),
    "approach": (1, "approach"),
}
"""For each decoded event: whose activity it is read from, and its label."""
REMOVALS = ("report_shared", "report_control", "shared", "control", "control_25")
SCORES = ("collisions", "vision", "distance")
NAMES = (
    *(f"{match}_{score}" for match in (*MATCHES, *REMOVALS) for score in SCORES),
    *(f"{removed}_variance" for removed in REMOVALS),
    *(f"decode_{target}{how}" for target in TARGETS for how in ("", "_unseen", "_report", "_shuffled")),
    *(f"sharing_{how}" for how in ("raw", "report", "held_out", "unseen", "first_steps", "every_episode")),
    *("dimensions", "dimensions_report", "partner", "partner_unseen", "partner_report"),
    *("valid_episodes", "vision", "recurrent_norm"),
)


def _key() -> jax.Array:
    return jax.random.key(0)


def where_defined() -> contextlib.suppress:
    """The analyses refuse too few episodes or events, and units that never vary."""
    return contextlib.suppress(ConfigError)


def _masks(recording: Recording) -> tuple[Mask, Mask]:
    """The steps of valid episodes, and those of them with the agents out of each other's field."""
    valid, in_vision = recording.valid, recording.before["in_vision"]
    used = np.broadcast_to(valid[:, None] & (valid.sum() >= FEWEST_EPISODES), in_vision.shape)
    return used, used & ~in_vision


def playing(players: Players) -> Measures:
    """C1, self-play, and the size of an RNN chaser's recurrent weights."""
    for match in MATCHES:
        yield from _scores(match, players, match)
    if "recurrent" in players.state.params:
        yield "recurrent_norm", float(np.linalg.norm(players.state.params["recurrent"]["kernel"][0]))


def _scores(name: str, players: Players, match: str) -> Measures:
    scores = behavior(players, match)
    return ((f"{name}_{score}", scores[score]) for score in SCORES)


def decoding(recording: Recording, as_reported: bool) -> Measures:
    """C2, with folds of whole episodes, and if asked with the report's shuffled steps too."""
    used, unseen = _masks(recording)
    for target, (seat, label) in TARGETS.items():
        decode = functools.partial(
            analysis.decode, recording.features[:, :, seat], recording.after[label], min_count=FEWEST_EVENTS
        )
        seen = used if label == "collision" else used & ~unseen
        with where_defined():
            yield f"decode_{target}", decode(mask=seen).balanced_accuracy
        if label != "collision":
            with where_defined():
                yield f"decode_{target}_unseen", decode(mask=unseen).balanced_accuracy
        if as_reported:
            with where_defined():
                found = decode(mask=seen, split="steps", draws=1)
                yield f"decode_{target}_report", found.balanced_accuracy
                yield f"decode_{target}_shuffled", found.null.mean()


def _plsc(recording: Recording) -> Callable[..., analysis.SharedDimensions]:
    chaser, explorer = np.moveaxis(recording.features, 2, 0)
    return functools.partial(analysis.plsc, chaser, explorer, key=_key(), mask=_masks(recording)[0], draws=0)


def sharing(recording: Recording, draws: int) -> Measures:
    """C3: the top correlation in each variant, and with `draws` the counts of dimensions."""
    plsc, (used, unseen) = _plsc(recording), _masks(recording)
    variants: dict[str, dict[str, Any]] = {
        "raw": {"held_out": False, "remove_time_locked": False},
        "report": {"held_out": False},
        "held_out": {},
        "unseen": {"mask": unseen},
        "first_steps": {"mask": used & (np.arange(used.shape[1]) < TRAINED_STEPS)},
        "every_episode": {"mask": None},
    }
    for name, options in variants.items():
        with where_defined():
            yield f"sharing_{name}", plsc(**options).top_correlation
    if draws:
        for name, options in (
            ("dimensions", {}),
            ("dimensions_report", variants["raw"] | {"test": "report"}),
        ):
            with where_defined():
                yield name, plsc(**options | {"held_out": False, "draws": draws}).significant or 0


def partner_representation(players: Players, recording: Recording) -> Measures:
    """C4: the share of the chaser's action space that only the explorer's behaviour explains."""

    def predictors(seat: int, *events: str) -> np.ndarray:
        place = recording.before["places"][:, :, seat] / (SIDE - 1)
        action = np.eye(len(MOVES))[recording.action[:, :, seat]]
        return np.dstack([place, action, *(recording.after[event] for event in events)])

    explain = functools.partial(
        analysis.partner_representation,
        analysis.neural_action_space(recording.features[:, :, 0], action_weights(players)),
        predictors(0, "collision", "approach", "chaser_new_field"),
        predictors(1, "escape", "explorer_new_field"),
        key=_key(),
    )
    used, unseen = _masks(recording)
    for name, mask, method in (
        ("", used, "held-out"),
        ("_unseen", unseen, "held-out"),
        ("_report", used, "report"),
    ):
        with where_defined():
            yield f"partner{name}", explain(mask=mask, method=method).value  # type: ignore[arg-type]


def removal(players: Players, recording: Recording, dims: int) -> Measures:
    """C5: self-play with shared dimensions, or a control, kept from the chaser's action head."""
    activity, (used, _) = recording.features[:, :, 0], _masks(recording)
    subspaces = {}
    with where_defined(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The closest control")  # The variance of each is reported.
        shared = functools.partial(analysis.shared_subspace, activity, dims=dims, mask=used)
        control = functools.partial(analysis.control_subspace, activity, key=_key(), mask=used)
        plsc = functools.partial(_plsc(recording), held_out=False)
        subspaces["report_shared"] = shared(plsc(remove_time_locked=False), method="report")
        subspaces["report_control"] = control(subspaces["report_shared"], method="report")
        subspaces["shared"] = shared(plsc())
        subspaces["control"] = control(subspaces["shared"])
        subspaces["control_25"] = control(subspaces["shared"], dims=25)
    for name, subspace in subspaces.items():
        yield from _scores(name, without(players, subspace), "together")
        yield f"{name}_variance", analysis.variance_removed(activity, subspace, mask=used)
