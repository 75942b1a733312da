"""The launches that end a head, and the logprobs that they leave."""

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from sennit.backends.cuda import tiles
from sennit.backends.cuda.builder import Builder
from sennit.backends.cuda.device import Device
from sennit.backends.cuda.kernels import records, sample
from sennit.backends.cuda.launch import Shape
from sennit.program import ops
from sennit.program.formats import Array
from sennit.program.step import ALL_TOKENS, Logprobs


def lower_sample(builder: Builder, op: ops.Sample, results: torch.Tensor) -> None:
    vocab = op.logits.width
    block = min(next_power_of_2(vocab), tiles.VOCABULARY_BLOCK)
    blocks = cdiv(vocab, block)
    narrow = {
        "sums": builder.scratch("sums", sample.NUM_SUMS.value * blocks),
        "searches": builder.scratch("searches", sample.SEARCH_WORDS.value, torch.float64),
        "BLOCKS": blocks,
    }
    wide = narrow | {"processed": builder.scratch("processed", blocks * block), "BLOCK": block}

    def by_block(shape: Shape) -> tuple[int, int]:
        return shape.rows, blocks

    def by_row(shape: Shape) -> tuple[int]:
        return (shape.rows,)

    def search(*, by_count: bool) -> None:
        with builder.only_if(lambda shape: shape.has_top_k if by_count else shape.has_top_p):
            for shift in sample.SHIFTS:
                builder.add(sample.measure, by_block, **wide, shift=shift, BY_COUNT=by_count)
                builder.add(
                    sample.narrow,
                    by_row,
                    **narrow,
                    shift=shift,
                    FIRST_SHIFT=sample.SHIFTS[0],
                    BY_COUNT=by_count,
                )

    builder.label = op.label
    builder.add(sample.process, by_block, **wide, logits=op.logits, VOCAB=vocab)
    search(by_count=True)
    search(by_count=False)
    builder.add(sample.weigh, by_block, **wide)
    builder.add(sample.pick, by_row, **wide, logits=op.logits, results=results, num_warps=8)
    with builder.only_if(lambda shape: shape.has_processed):
        builder.add(sample.report, by_block, **wide, logits=op.logits, VOCAB=vocab)


class Reports:
    """The ranks and top tokens of the outputs in one run of a head, on their way to the host."""

    def __init__(
        self, device: Device, logits: torch.Tensor, results: torch.Tensor, wanted: dict[int, int]
    ) -> None:
        """`wanted` has `StepInput.num_top` by row of these logits and results."""
        self._wanted = wanted
        tokens = results[:, records.RESULT_TOKEN.value, None].clamp(0, logits.shape[1] - 1).long()
        self._ranks = device.to_host((logits > logits.gather(1, tokens)).sum(1) + 1)
        self._whole = {
            row: device.to_host(logits[row]) for row, count in wanted.items() if count == ALL_TOKENS
        }
        if (most := max(wanted.values())) > 0:
            # A stable sort puts the lower id first among equals. Adding zero makes the two zeros equal.
            values, ids = (logits + 0.0).sort(dim=1, descending=True, stable=True)
            self._top_values, self._top_ids = device.to_host(values[:, :most]), device.to_host(ids[:, :most])

    def read(self, results: Array) -> dict[int, Logprobs]:
        """Once the device has been waited for. `results` are the host's copy."""
        reports, ranks = {}, self._ranks.tolist()
        for row, count in self._wanted.items():
            logits, top = np.empty(0, np.float32), []
            if count == ALL_TOKENS:
                logits = self._whole[row].numpy()
            elif count:
                logits, top = self._top_values[row, :count].numpy(), self._top_ids[row, :count].tolist()
            _, logprob, largest, log_total = results[row].view(np.float32)
            with np.errstate(all="ignore"):  # a row that failed
                values = np.concatenate([[logprob], logits - largest - log_total])
            token = results[row, records.RESULT_TOKEN.value]
            reports[row] = Logprobs(values, np.array([token, ranks[row], *top], np.int32))
        return reports
