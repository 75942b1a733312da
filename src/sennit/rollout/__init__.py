"""Sampling for reinforcement learning, from a trainer's live module. See docs/rollouts.md."""

from sennit.rollout.batches import RolloutBatch, RolloutRequest, SamplingConfig
from sennit.rollout.rollout import Rollout
from sennit.rollout.trl import trl_rollout_func
from sennit.rollout.waves import Completion, RolloutStats

__all__ = [
    "Completion",
    "Rollout",
    "RolloutBatch",
    "RolloutRequest",
    "RolloutStats",
    "SamplingConfig",
    "trl_rollout_func",
]
