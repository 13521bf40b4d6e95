"""What a write that keeps a batch's logits still changes: gradients now (A.4), and value later (A.6)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .consultations import Head
from .learner import Continual, ContinualState, undo_write
from .losses import cross_entropy, head_logits


def gradient_change(learner: Continual, state: ContinualState) -> dict[str, Float[Array, ""]]:
    """How the latest update's write changed its protected batch's mean loss and gradients, in inference mode.

    The logits, loss and head gradient stay within the write's tolerance. The feature gradient moves by
    r (W' - W), where r is the loss's gradient in the logits. Gradients' changes are relative to their norms.
    """
    inputs, labels = learner.tasks.train.take(state.batch.ids)
    features, seen = (
        learner.features(state, inputs, state.batch.live),
        learner.schedule.seen(state.updates - 1),
    )

    def observe(head: Head) -> tuple[Array, Array, Array, Array]:
        def loss(head: Head, features: Array) -> Array:
            return cross_entropy(head_logits(head, features), labels, seen).mean(where=state.batch.live)

        value, (of_head, of_features) = jax.value_and_grad(loss, (0, 1))(head, features)
        return head_logits(head, features), value, of_head, of_features[:, :-1]

    before = observe(state.unwritten[0])
    logits, loss, of_head, of_features = map(jnp.subtract, observe(state.params["head"]), before)
    return {
        "logit_change": jnp.abs(logits).max(),
        "loss_change": loss,
        "head_gradient_change": jnp.linalg.norm(of_head) / jnp.linalg.norm(before[2]),
        "feature_gradient_change": jnp.linalg.norm(of_features) / jnp.linalg.norm(before[3]),
    }


def future_value(learner: Continual, state: ContinualState, steps: int) -> Callable[[Head], Float[Array, ""]]:
    """Minus the validation cross-entropy after `steps` more updates without writes, for any head.

    The random draws are those that training would make. `jax.jvp` works on it as it is, in constant memory.
    `jax.grad` needs an encoder whose `room` is None, and keeps one state for each step.
    """

    @jax.checkpoint
    def practise(state: ContinualState, _: None) -> tuple[ContinualState, None]:
        return learner.practise(state, state.updates, learner.salts(state, state.updates))[0], None

    def value(head: Head) -> Array:
        end, _ = jax.lax.scan(practise, state._replace(params=state.params | {"head": head}), length=steps)
        return -learner.panel(end).summary()["cross_entropy"]

    return value


def future_sensitivity(learner: Continual, state: ContinualState, steps: int) -> Head:
    """The gradient of `future_value` in the head, through the optimiser's state and every update."""
    return jax.grad(future_value(learner.replace(encoder=learner.encoder.replace(room=None)), state, steps))(
        state.params["head"]
    )


def first_order_value(learner: Continual, state: ContinualState, steps: int) -> Float[Array, ""]:
    """The latest update's write's effect on `future_value`, to first order."""
    parent = undo_write(state)
    head = parent.params["head"]
    return jax.jvp(future_value(learner, parent, steps), (head,), (state.params["head"] - head,))[1]
