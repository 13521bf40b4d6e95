"""Proximal feature optimisation (Moalla et al. 2024), as the traps paper uses it (Appendix P.1)."""

from jaxtyping import PyTree

from scst_jax.envs.config import NonNegative

from .interventions import Batch, Intervention, Losses


class PFO(Intervention):
    """Penalise a layer's mean squared displacement from its output when the update's rollout was collected.

    The mean is over coordinates as well as samples. It is reported as `pfo_loss`.
    """

    coefficient: NonNegative = 1.0
    layer: str = "actor/linear_1"
    """The default is the last preactivation of `CNNPolicy`'s actor."""

    def losses(self, losses: Losses, batch: Batch, slot: PyTree) -> Losses:
        now, before = (
            batch.layer(self.layer, params, batch.observation) for params in (batch.params, batch.old_params)
        )
        displacement = ((now - before) ** 2).reshape(len(now), -1).mean(-1)
        return losses | {"pfo": losses.get("pfo", 0) + self.coefficient * displacement}
