"""Quantised rows in a plain form that no instruction set has a say in."""

from typing import NamedTuple

from sennit.plan.formats import Array


class Blocks(NamedTuple):
    """Each run of 32 inputs has a scale and a zero. A row that ends inside a run is padded.

    A weight is scale * (code - zero) in int8, and scale * (code - zero / 8) in int4. A matrix that isn't
    `wide` rounds the scales to fp16, and takes every int8 zero for 128.
    """

    codes: Array  # uint8; int4 has two in a byte, the earlier in the low half
    scales: Array  # float32 [rows, runs]
    zeros: Array  # uint8 [rows, runs]; under 128 for int4
