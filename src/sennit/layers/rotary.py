"""Rotary position embeddings. The frequencies are fixed at load, so a token's bits never depend on length."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sennit.checkpoint import Config
from sennit.errors import CheckpointError
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Array
from sennit.program.recorder import Recorder

_SHARED_KEYS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")


def rope_parameters(config: Config, default_theta: float = 10_000.0) -> Config:
    """One flat section, from either the old spelling (rope_theta and rope_scaling) or the new."""
    section = config.section("rope_scaling").raw or config.section("rope_parameters").raw
    values = {"rope_theta": default_theta, **{key: config.raw[key] for key in _SHARED_KEYS if key in config}}
    values.update({key: value for key, value in section.items() if value is not None})
    if "original_max_position_embeddings" in config:
        values["original_max_position_embeddings"] = config.raw["original_max_position_embeddings"]
    return Config(values)


def _original_length(rope: Config) -> int:
    return rope.integer("original_max_position_embeddings", "max_position_embeddings")


def _stretch(rope: Config) -> float:
    if "factor" in rope:
        return rope.positive("factor")
    return rope.integer("max_position_embeddings") / _original_length(rope)


def _llama3(rope: Config, frequencies: Array) -> tuple[Array, float]:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = _original_length(rope) * frequencies.astype(np.float64) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return frequencies * (kept + (1 - kept) / rope.positive("factor")), 1.0


def yarn_magnitude(rope: Config, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(_stretch(rope), 1))


def _yarn(rope: Config, frequencies: Array) -> tuple[Array, float]:
    stretch, half = _stretch(rope), len(frequencies)

    def channel_with(turns: float) -> float:
        return half * math.log(_original_length(rope) / (2 * math.pi * turns), rope.number("rope_theta"))

    low = channel_with(rope.positive("beta_fast", default=32))
    high = channel_with(rope.positive("beta_slow", default=1))
    if rope.flag("truncate", default=True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * half - 1)
    stretched = np.clip((np.arange(half) - low) / (high - low or 0.001), 0, 1)
    above, below = rope.number("mscale", default=0), rope.number("mscale_all_dim", default=0)
    scale = (
        yarn_magnitude(rope, above) / yarn_magnitude(rope, below)
        if above and below
        else yarn_magnitude(rope, 1)
    )
    return frequencies * (1 - stretched + stretched / stretch), rope.number("attention_factor", default=scale)


def _divided(rope: Config, key: str, frequencies: Array) -> Array:
    """Each frequency over its entry in the list that `key` names."""
    divisors = rope.items(key)
    if len(divisors) != len(frequencies) or not all(
        isinstance(x, int | float) and 0 < x < 1e38 for x in divisors
    ):
        raise CheckpointError(
            f"the rotary setting {key} is {divisors!r:.60}; expected {len(frequencies)} positive numbers"
        )
    return frequencies / np.array(divisors, np.float32)


def _longrope(rope: Config, frequencies: Array) -> tuple[Array, float]:
    original, stretch = _original_length(rope), _stretch(rope)
    key = "long_factor" if rope.integer("max_model_len", default=original) > original else "short_factor"
    scale = math.sqrt(1 + math.log(max(stretch, 1), max(original, 2)))
    return _divided(rope, key, frequencies), rope.number("attention_factor", default=scale)


def _proportional(rope: Config, frequencies: Array) -> tuple[Array, float]:
    """Channels pair up over the whole head, and only the fastest pairs turn."""
    turning = int(rope.positive("partial_rotary_factor", default=1) * len(frequencies))
    return frequencies * (np.arange(len(frequencies)) < turning) / rope.positive("factor", default=1), 1.0


# Each maps the plain frequencies to the scaled ones, and gives the factor on cos and sin.
_SCALINGS: dict[str, Callable[[Config, Array], tuple[Array, float]]] = {
    "default": lambda _, frequencies: (frequencies, 1.0),
    # Dynamic scaling starts beyond max_position_embeddings, which max_model_len never exceeds.
    "dynamic": lambda _, frequencies: (frequencies, 1.0),
    "linear": lambda rope, frequencies: (frequencies / rope.positive("factor"), 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Array
    scale: float
    head_dim: int
    max_positions: int | None  # that the scaling is meant for, if it says
    interleaved: bool = False

    @classmethod
    def from_config(cls, rope: Config, head_dim: int, *, interleaved: bool = False) -> Rotary:
        """`rope` comes from `rope_parameters`. For longrope, its `max_model_len` picks the factors."""
        kind = rope.text("rope_type", "type", default="default")
        if kind not in _SCALINGS:
            raise CheckpointError(
                f"the rotary type (rope_type) is {kind!r}; Sennit supports {', '.join(_SCALINGS)}"
            )
        fraction = rope.positive("partial_rotary_factor", default=1)
        width = int(head_dim * (max(fraction, 1) if kind == "proportional" else fraction))
        if width % 2 or not 0 < width <= head_dim:
            raise CheckpointError(
                f"rotary covers {width} of a head's {head_dim} channels; expected an even part"
            )
        if not 1 < (theta := rope.number("rope_theta")) < 1e38:
            raise CheckpointError(f"rope_theta is {theta:g}; expected a number between 1 and 1e38")
        # Rounded as in training, where each of these steps is in fp32.
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies, scale = _SCALINGS[kind](rope, 1 / periods)
        if "frequency_divisors" in rope:  # how a GGUF file gives Llama 3's scaling
            frequencies = _divided(rope, "frequency_divisors", frequencies)
        reach = None
        if kind == "yarn":
            reach = max(int(_original_length(rope) * _stretch(rope)), rope.integer("max_position_embeddings"))
        elif kind == "longrope" and "max_model_len" not in rope:
            reach = min(_original_length(rope), rope.integer("max_position_embeddings"))
        return cls(frequencies.astype(np.float32), scale, head_dim, reach, interleaved)

    def __call__(self, recorder: Recorder, heads: Buffer, step: int | None = None) -> None:
        """Rotate every head of `heads` in place. They start `step` columns apart, if not side by side."""
        table = recorder.shared(
            self,
            2 * len(self.frequencies),
            lambda out: recorder.add(ops.RotaryTable(self.frequencies, out, self.scale)),
        )
        recorder.add(ops.Rotate(heads, table, step or self.head_dim, interleaved=self.interleaved))


@dataclass(frozen=True)
class Temperature:
    """Sharpens attention a little more after each `period` tokens."""

    period: float
    scale: float
    shift: int = 1  # added to the position

    def __call__(self, recorder: Recorder, queries: Buffer) -> None:
        table = recorder.shared(
            self, 1, lambda out: recorder.add(ops.TemperatureTable(out, self.period, self.scale, self.shift))
        )
        recorder.add(ops.Map(queries, queries, factor=table, label="rotary"))
