"""What Sennit accepts of each op, and the one error that lists everything else in a graph."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sennit.errors import CheckpointError
from sennit.onnx.graph import Graph, Node

ATTENTION = "com.microsoft.GroupQueryAttention"
# An attribute's type, or the values that it may have.
Allowed = type | tuple[object, ...]


@dataclass(frozen=True)
class Rule:
    apply: Callable[..., Any]
    attributes: Mapping[str, Allowed]
    inputs: Collection[int]  # the places that may be filled
    outputs: Collection[int]

    def objections(self, node: Node) -> Iterator[str]:
        for name, value in node.attributes.items():
            allowed = self.attributes.get(name, ())
            if not (isinstance(value, allowed) if isinstance(allowed, type) else value in allowed):
                yield f"{name}={value!r:.30}" if isinstance(value, int | float | str | list) else name
        for kind, names, places in (
            ("input", node.inputs, self.inputs),
            ("output", node.outputs, self.outputs),
        ):
            yield from (f"{kind} {index}" for index, name in enumerate(names) if name and index not in places)


class Rules(dict[str, Rule]):
    def add(
        self,
        op: str,
        inputs: int | Collection[int],
        outputs: Collection[int] = (0,),
        /,
        **attributes: Allowed,
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """A decorator that enters a function as the rule for `op`."""

        def enter(apply: Callable[..., Any]) -> Callable[..., Any]:
            self[op] = Rule(apply, attributes, range(inputs) if isinstance(inputs, int) else inputs, outputs)
            return apply

        return enter


def refuse_unsupported(graph: Graph, choose: Callable[[str], Rule | None]) -> None:
    if problems := sorted(set(_problems(graph.nodes, choose))):
        raise CheckpointError(
            f"the graph uses what Sennit doesn't support: {', '.join(problems)}. "
            "Export a Llama, Qwen, Gemma or Phi decoder for the CPU with onnxruntime-genai's builder."
        )


def _problems(nodes: Sequence[Node], choose: Callable[[str], Rule | None]) -> Iterator[str]:
    for node in nodes:
        if (rule := choose(node.op)) is None:
            yield node.op
        else:
            yield from (f"{node.op} with {objection}" for objection in rule.objections(node))
        for value in node.attributes.values():
            if isinstance(value, Graph):
                yield from _problems(value.nodes, choose)


# The attributes that the op takes under the same names, and then those that must keep their defaults.
ATTENTION_OPTIONS: dict[str, Allowed] = {
    **dict.fromkeys(("num_heads", "kv_num_heads", "local_window_size"), int),
    **dict.fromkeys(("scale", "softcap"), float),
    **dict.fromkeys(("do_rotary", "rotary_interleaved", "sliding_window_cache"), (0, 1)),
    "smooth_softmax": (-1, 0, 1),
}
ATTENTION_ATTRIBUTES: dict[str, Allowed] = {
    **ATTENTION_OPTIONS,
    "causal": (1,),
    "qk_output": (0,),
    "kv_cache_bit_width": (0,),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
    **dict.fromkeys(("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"), float),  # idle without the norms
}
