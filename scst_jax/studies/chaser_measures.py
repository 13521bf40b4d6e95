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
from scst_jax.analysis.subspaces import MISMATCH
from scst_jax.envs.chaser import MOVES, SIDE
from scst_jax.envs.config import ConfigError

from .chaser_recordings import Players, Recording, action_weights, behavior, without

Measures = Iterator[tuple[str, float | analysis.Usage]]
"""By name. An analysis gives its value, and then its usage under the same name."""
Mask = Bool[np.ndarray, "episodes time"]

TASKS = ("social", "non-social")
NETWORKS = ("trained", "untrained", "yoked", "no memory", "early")
"""Untrained networks play their own episodes. Yoked ones are the same, but watch the trained pair's."""
FEWEST_EPISODES, FEWEST_EVENTS, TRAINED_STEPS = 3, 50, 100
FEWEST_HELD_OUT = 8
"""Episodes for held-out sharing and partner representation, and for any measure out of sight."""
FEWEST_UNSEEN_STEPS = 500
TARGETS = {
    "collision": (0, "collision"),
    "explorer_collision": (1, "collision"),
    "escape": (0, "escape"),
    "approach": (1, "approach"),
}
"""For each decoded event: whose activity it is read from, and its label."""
REMOVALS = ("report_shared", "report_control", "shared", "control", "control_25")
SCORES = ("collisions", "vision", "distance")
ANALYSES = (
    *(f"decode_{target}{how}" for target in TARGETS for how in ("", "_unseen", "_report")),
    *(f"sharing_{how}" for how in ("raw", "report", "held_out", "unseen", "first_steps", "other_rule")),
    *("partner", "partner_unseen", "partner_report"),
)
"""The measures that have a usage. The other rule keeps degenerate episodes only if the study does not."""
COUNTS = ("episodes", "steps", "steps left out", "units left out")
NAMES = (
    *ANALYSES,
    *(f"{match}_{score}" for match in (*MATCHES, *REMOVALS) for score in SCORES),
    *(f"{removed}_variance" for removed in REMOVALS),
    *(f"decode_{target}_shuffled" for target in TARGETS),
    *("dimensions", "dimensions_report", "control_unmatched"),
    *("valid_episodes", "unseen_steps", "vision", "recurrent_norm"),
)


def _key() -> jax.Array:
    return jax.random.key(0)


def counts(usage: analysis.Usage) -> list[int]:
    """In the order of `COUNTS`."""
    return [usage.episodes, usage.steps, usage.left_out_steps, sum(map(len, usage.left_out_units.values()))]


@contextlib.contextmanager
def where_defined() -> Iterator[None]:
    """The analyses refuse too few episodes or events, and units that never vary, or warn of too few steps."""
    with warnings.catch_warnings(), contextlib.suppress(ConfigError, UserWarning):
        warnings.filterwarnings("error", "(No|Few) held-out")
        yield


def enough(mask: Mask, episodes: int, steps: int = 0) -> Mask:
    """The mask, or an empty one, which every analysis refuses, if it has fewer episodes or steps."""
    return mask & (mask.any(axis=1).sum() >= episodes and mask.sum() >= steps)


def out_of_sight(used: Mask, in_vision: Mask) -> Mask:
    """The steps with the agents out of each other's field, if there are enough."""
    return enough(used & ~in_vision, FEWEST_HELD_OUT, FEWEST_UNSEEN_STEPS)


def _masks(recording: Recording) -> tuple[Mask, Mask, Mask]:
    """The steps of kept episodes: for any measure, for a held-out one, and for one out of sight."""
    in_vision = recording.before["in_vision"]
    kept = np.broadcast_to(recording.kept[:, None], in_vision.shape)
    return enough(kept, FEWEST_EPISODES), enough(kept, FEWEST_HELD_OUT), out_of_sight(kept, in_vision)


def _analysed(name: str, field: str, analyse: Callable[..., Any], **options: Any) -> Measures:
    with where_defined():
        found = analyse(**options)
        return iter([(name, getattr(found, field)), (name, found.usage)])
    return iter(())


def coverage(recording: Recording) -> Measures:
    """What there is to analyse, whether or not it is enough."""
    yield "valid_episodes", recording.valid.sum()
    yield "unseen_steps", np.sum(~recording.before["in_vision"][recording.kept])
    yield "vision", recording.vision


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
    used, _, unseen = _masks(recording)
    for target, (seat, label) in TARGETS.items():
        decode = functools.partial(
            analysis.decode, recording.features[:, :, seat], recording.after[label], min_count=FEWEST_EVENTS
        )
        name, seen = f"decode_{target}", used
        if label != "collision":
            seen = used & recording.before["in_vision"]
            yield from _analysed(f"{name}_unseen", "balanced_accuracy", decode, mask=unseen)
        yield from _analysed(name, "balanced_accuracy", decode, mask=seen)
        if as_reported:
            with contextlib.suppress(ConfigError):
                found = decode(mask=seen, split="steps", draws=1)
                yield f"{name}_report", found.balanced_accuracy
                yield f"{name}_report", found.usage
                yield f"{name}_shuffled", found.null.mean()


def _plsc(recording: Recording) -> Callable[..., analysis.SharedDimensions]:
    chaser, explorer = np.moveaxis(recording.features, 2, 0)
    return functools.partial(analysis.plsc, chaser, explorer, key=_key(), mask=_masks(recording)[0], draws=0)


def sharing(recording: Recording, draws: int) -> Measures:
    """C3: the top correlation in each variant, and with `draws` the counts of dimensions."""
    plsc, (_, held_out, unseen) = _plsc(recording), _masks(recording)
    _, other_rule, _ = _masks(recording._replace(keep_degenerate=not recording.keep_degenerate))
    variants: dict[str, dict[str, Any]] = {
        "raw": {"held_out": False, "remove_time_locked": False},
        "report": {"held_out": False},
        "held_out": {"mask": held_out},
        "unseen": {"mask": unseen},
        "first_steps": {"mask": held_out & (np.arange(held_out.shape[1]) < TRAINED_STEPS)},
        "other_rule": {"mask": other_rule},
    }
    for name, options in variants.items():
        yield from _analysed(f"sharing_{name}", "top_correlation", plsc, **options)
    if draws:
        for name, options in (
            ("dimensions", {}),
            ("dimensions_report", variants["raw"] | {"test": "report"}),
        ):
            with contextlib.suppress(ConfigError):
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
    used, held_out, unseen = _masks(recording)
    for name, mask, method in (
        ("", held_out, "held-out"),
        ("_unseen", unseen, "held-out"),
        ("_report", used, "report"),
    ):
        yield from _analysed(f"partner{name}", "value", explain, mask=mask, method=method)


def removal(players: Players, recording: Recording, dims: int) -> Measures:
    """C5: self-play with shared dimensions, or a control, kept from the chaser's action head."""
    activity, used = recording.features[:, :, 0], _masks(recording)[0]
    subspaces = {}
    with where_defined():
        warnings.filterwarnings("ignore", "The closest control")  # Such pairs are counted below.
        shared = functools.partial(analysis.shared_subspace, activity, dims=dims, mask=used)
        control = functools.partial(analysis.control_subspace, activity, key=_key(), mask=used)
        plsc = functools.partial(_plsc(recording), held_out=False)
        subspaces["report_shared"] = shared(plsc(remove_time_locked=False), method="report")
        subspaces["report_control"] = control(subspaces["report_shared"], method="report")
        subspaces["shared"] = shared(plsc())
        subspaces["control"] = control(subspaces["shared"])
        subspaces["control_25"] = control(subspaces["shared"], dims=25)
    shares = {name: analysis.variance_removed(activity, each, mask=used) for name, each in subspaces.items()}
    yield from ((f"{name}_variance", share) for name, share in shares.items())
    if "control" in shares:
        unmatched = abs(shares["control"] - shares["shared"]) > MISMATCH * shares["shared"]
        yield "control_unmatched", unmatched
        if unmatched:
            del subspaces["control"]
    for name, subspace in subspaces.items():
        yield from _scores(name, without(players, subspace), "together")
