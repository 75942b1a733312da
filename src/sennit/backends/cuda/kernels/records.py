"""How a step lies in one array of int32, which `tables.py` writes and the kernels read.

A header gives the addresses of five lists of records. An address is an index into the same array.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from sennit.program import limits

PAGE_TOKENS = constexpr(limits.PAGE_TOKENS)
# More than a convolution has taps, so only a sequence's first chunk reads the state.
CHUNK_ROWS = constexpr(16)

ROWS, SEQUENCES, CHUNKS, PICKED, OUTPUTS, SEQUENCE_WORDS, HEADER_WORDS = map(constexpr, range(7))
# A row. One that only pads the step belongs to a sequence without rows.
TOKEN, POSITION, ROW_SEQUENCE, ROW_WORDS = map(constexpr, range(4))
# A sequence, which ends in the address of its table on each track. A table is its length, then its entries.
FIRST_ROW, NUM_ROWS, TABLES = map(constexpr, range(3))
CHUNK_SEQUENCE, CHUNK_OFFSET, CHUNK_WORDS = map(constexpr, range(3))
# An output. SAMPLER, HISTORY, ALLOWED and LOGPROBS are addresses, or 0. The last two fields are a loop's.
ROW, TARGET, LENGTH, REPORTS, SAMPLER, HISTORY, ALLOWED, MAX_LENGTH, LOGPROBS, OUTPUT_WORDS = map(
    constexpr, range(10)
)
IDLE = constexpr(-2)  # as a target: the output is padding, or its sequence has finished
# A sampler: floats, then integers. Its end tokens, biased tokens and their biases follow.
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = map(constexpr, range(6))
TOP_K, KEY_LOW, KEY_HIGH, PROCESSED, PROMPT_LENGTH, MIN_LENGTH, NUM_ENDS, NUM_BIASED, SAMPLER_WORDS = map(
    constexpr, range(6, 15)
)
# An output's result, in an array of its own. All but the token are floats.
RESULT_TOKEN, RESULT_LOGPROB, RESULT_LARGEST, RESULT_LOG_TOTAL, RESULT_WORDS = map(constexpr, range(5))


@triton.jit
def row_record(step: tensor, row: tensor) -> tensor:
    return step + tl.load(step + ROWS) + row * ROW_WORDS


@triton.jit
def sequence_record(step: tensor, index: tensor) -> tensor:
    return step + tl.load(step + SEQUENCES) + index * tl.load(step + SEQUENCE_WORDS)


@triton.jit
def output_record(step: tensor, index: tensor) -> tensor:
    return step + tl.load(step + OUTPUTS) + index * OUTPUT_WORDS


@triton.jit
def read_chunk(step: tensor, index: tensor) -> tuple[tensor, tensor, tensor]:
    """Its sequence's record, its offset in that sequence's rows, and how many rows it has."""
    chunk = step + tl.load(step + CHUNKS) + index * CHUNK_WORDS
    sequence, offset = sequence_record(step, tl.load(chunk + CHUNK_SEQUENCE)), tl.load(chunk + CHUNK_OFFSET)
    return sequence, offset, tl.minimum(tl.load(sequence + NUM_ROWS) - offset, CHUNK_ROWS)


@triton.jit
def read_table(step: tensor, sequence: tensor, track: tensor) -> tuple[tensor, tensor]:
    """Its entries, and how many there are."""
    table = step + tl.load(sequence + TABLES + track)
    return table + 1, tl.load(table)


@triton.jit
def find_page(step: tensor, row: tensor, track: tensor) -> tuple[tensor, tensor]:
    """The unit that stores a row, or a negative number, and the row's place in it."""
    record = row_record(step, row)
    position, sequence = tl.load(record + POSITION), sequence_record(step, tl.load(record + ROW_SEQUENCE))
    pages, num_pages = read_table(step, sequence, track)
    page = position // PAGE_TOKENS
    unit = tl.load(pages + page, (page < num_pages) & (tl.load(sequence + NUM_ROWS) > 0), -1)
    return unit.to(tl.int64), position % PAGE_TOKENS


@triton.jit
def read_float(word: tensor) -> tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
