"""Pure learners, their networks and losses, and interventions on them."""

from .controller_probe import ControllerProbe, ProbeTask, measure_controllers
from .distributions import Categorical, Gaussian, RouteThenControl
from .episodes import episode_returns, force
from .interventions import Batch, Freeze, Intervention, LossTerm, VisitationFloor
from .layers import MLP, Dense, RankProjector
from .learner import Agent, Average, Learner, Stream
from .overlap import OverlapPenalty
from .policies import FlaxPolicy, MLPPolicy, Policy
from .ppo import PPO
from .ppo_data import PPOState
from .ppo_losses import SquaredError, Standardize
from .probes import cross_talk
from .starts import StartMixture
from .two_step import TwoStepPolicy, measure_trap, route_probability, two_step_ppo

__all__ = [
    "MLP",
    "PPO",
    "Agent",
    "Average",
    "Batch",
    "Categorical",
    "ControllerProbe",
    "Dense",
    "FlaxPolicy",
    "Freeze",
    "Gaussian",
    "Intervention",
    "Learner",
    "LossTerm",
    "MLPPolicy",
    "OverlapPenalty",
    "PPOState",
    "Policy",
    "ProbeTask",
    "RankProjector",
    "RouteThenControl",
    "SquaredError",
    "Standardize",
    "StartMixture",
    "Stream",
    "TwoStepPolicy",
    "VisitationFloor",
    "cross_talk",
    "episode_returns",
    "force",
    "measure_controllers",
    "measure_trap",
    "route_probability",
    "two_step_ppo",
]
