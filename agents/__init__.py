"""Pure learners, their networks and losses, and interventions on them."""

from .controller_probe import ControllerProbe, ProbeTask, measure_controllers
from .distributions import Categorical, Gaussian, RouteThenControl
from .episodes import episode_returns, force
from .interventions import Batch, Freeze, Intervention, LossTerm, VisitationFloor
from .layers import MLP, Dense, RankProjector
from .learner import Agent, Average, Learner, Stream
from .matching import MatchingPolicy, matching_ppo, measure_matching
from .overlap import OverlapPenalty
from .policies import FlaxPolicy, MLPPolicy, Policy
from .ppo import PPO
from .ppo_data import PPOState
from .ppo_losses import SquaredError, Standardize
from .probes import Interference, cross_talk, interference
from .routing import route_probability
from .sequential import SequentialPolicy, measure_sequential, sequential_ppo
from .starts import StartMixture
from .two_step import TwoStepPolicy, measure_trap, two_step_ppo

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
    "Interference",
    "Intervention",
    "Learner",
    "LossTerm",
    "MLPPolicy",
    "MatchingPolicy",
    "OverlapPenalty",
    "PPOState",
    "Policy",
    "ProbeTask",
    "RankProjector",
    "RouteThenControl",
    "SequentialPolicy",
    "SquaredError",
    "Standardize",
    "StartMixture",
    "Stream",
    "TwoStepPolicy",
    "VisitationFloor",
    "cross_talk",
    "episode_returns",
    "force",
    "interference",
    "matching_ppo",
    "measure_controllers",
    "measure_matching",
    "measure_sequential",
    "measure_trap",
    "route_probability",
    "sequential_ppo",
    "two_step_ppo",
]
