"""Pure learners, their networks and losses, and interventions on them."""

from .chaser import WeightNorm, chaser_ppo
from .cnn_policy import CNNPolicy
from .continual import Continual
from .controller_probe import ControllerProbe, ProbeTask, measure_controllers
from .convolutions import Conv, flatten_images
from .distributions import Categorical, Gaussian, RouteThenControl
from .doorkey import doorkey_outcomes, doorkey_ppo, doorkey_probes
from .dreamer import DreamerV3
from .episodes import episode_returns, force
from .fiber_head import HeadWrite, write_head
from .groups import GroupWeights, PhaseReplay, ProtectedFitting
from .interventions import Batch, Freeze, Intervention, LossTerm, VisitationFloor
from .layers import MLP, Dense, RankProjector, orthogonal
from .learner import Agent, Average, Learner, Stream
from .matching import MatchingPolicy, matching_ppo, measure_matching
from .mppi import MPPI
from .overlap import OverlapPenalty
from .pair import PairPPO
from .pfo import PFO
from .policies import FlaxPolicy, MLPPolicy, Policy
from .ppo import PPO
from .ppo_data import PPOState
from .ppo_losses import SquaredError, Standardize
from .probes import Interference, cross_talk, interference
from .routing import route_probability
from .sac import SAC
from .sequence_policies import FrameStackPolicy, RNNPolicy, SequencePolicy, SSMPolicy, TransformerPolicy
from .sequential import SequentialPolicy, measure_sequential, sequential_ppo
from .starts import StartMixture
from .tdmpc2 import TDMPC2
from .tdmpc2_model import LatentModel
from .two_step import TwoStepPolicy, measure_trap, two_step_ppo

__all__ = [
    "MLP",
    "MPPI",
    "PFO",
    "PPO",
    "SAC",
    "TDMPC2",
    "Agent",
    "Average",
    "Batch",
    "CNNPolicy",
    "Categorical",
    "Continual",
    "ControllerProbe",
    "Conv",
    "Dense",
    "DreamerV3",
    "FlaxPolicy",
    "FrameStackPolicy",
    "Freeze",
    "Gaussian",
    "GroupWeights",
    "HeadWrite",
    "Interference",
    "Intervention",
    "LatentModel",
    "Learner",
    "LossTerm",
    "MLPPolicy",
    "MatchingPolicy",
    "OverlapPenalty",
    "PPOState",
    "PairPPO",
    "PhaseReplay",
    "Policy",
    "ProbeTask",
    "ProtectedFitting",
    "RNNPolicy",
    "RankProjector",
    "RouteThenControl",
    "SSMPolicy",
    "SequencePolicy",
    "SequentialPolicy",
    "SquaredError",
    "Standardize",
    "StartMixture",
    "Stream",
    "TransformerPolicy",
    "TwoStepPolicy",
    "VisitationFloor",
    "WeightNorm",
    "chaser_ppo",
    "cross_talk",
    "doorkey_outcomes",
    "doorkey_ppo",
    "doorkey_probes",
    "episode_returns",
    "flatten_images",
    "force",
    "interference",
    "matching_ppo",
    "measure_controllers",
    "measure_matching",
    "measure_sequential",
    "measure_trap",
    "orthogonal",
    "route_probability",
    "sequential_ppo",
    "two_step_ppo",
    "write_head",
]
