"""The standard workloads."""

from dataclasses import dataclass

from sennit.errors import InvalidArgumentError


@dataclass(frozen=True)
class Workload:
    """With no decode steps the prompt is timed. Otherwise only the decode steps are."""

    name: str
    num_prompt_tokens: int
    num_decode_steps: int = 0
    num_streams: int = 1

    @property
    def num_timed_tokens(self) -> int:
        return self.num_streams * (self.num_decode_steps or self.num_prompt_tokens)

    @property
    def sequence_length(self) -> int:
        """The step that ends the prompt yields a token too."""
        return self.num_prompt_tokens + 1 + self.num_decode_steps


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("prefill", 512),
        Workload("decode", 16, num_decode_steps=64),
        Workload("16-streams", 128, num_decode_steps=64, num_streams=16),
        Workload("prefill-4k", 4096),
        Workload("decode-4k", 4096, num_decode_steps=64),
    )
}
ALL_WORKLOADS = ",".join(WORKLOADS)


def select_workloads(names: str) -> list[Workload]:
    """Looks up names that are separated by commas."""
    unique = dict.fromkeys(name.strip() for name in names.split(","))
    for name in unique:
        if name not in WORKLOADS:
            raise InvalidArgumentError(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    return [WORKLOADS[name] for name in unique]
