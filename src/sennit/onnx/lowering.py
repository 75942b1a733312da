"""From a decoder's graph to its steps."""

import itertools
from dataclasses import dataclass

from sennit.checkpoint.files import one_line
from sennit.errors import CheckpointError
from sennit.onnx.graph import Constant, Graph, Node
from sennit.onnx.host import HOST_RULES, Host
from sennit.onnx.matrices import Parts
from sennit.onnx.rules import RULES, OnHost, Operand, Picked, Runs
from sennit.onnx.steps import Attend, LastToken, Lookup, Rotate, Step, in_order
from sennit.onnx.support import refuse_unsupported


@dataclass(frozen=True)
class LoweredGraph:
    host: Host
    steps: list[Step]
    results: dict[str, Step]  # the graph's outputs, other than the caches
    lookup: Lookup
    layers: list[Attend]
    pruned_head: list[Step]  # the end of `steps` from a LastToken on, if there is one

    @property
    def matrices(self) -> list[Parts]:
        return list(dict.fromkeys(step.parts for step in self.steps if step.parts))

    @property
    def rotary_head_sizes(self) -> dict[tuple[str, str], int]:
        """For each pair of rotary tables, the narrowest head that it must fit."""
        rotations = (step for step in self.steps if isinstance(step, Rotate))
        return {step.tables: step.head_size for step in sorted(rotations, key=lambda step: -step.head_size)}


def lower(graph: Graph) -> LoweredGraph:
    # Some ops have a rule in each table. The host's take more, so the others are checked again on use.
    refuse_unsupported(graph, lambda op: HOST_RULES.get(op) or RULES.get(op))
    operands: dict[str, Operand] = {**graph.constants, **graph.inputs}
    host_nodes = []
    for node in _with_swish(graph.nodes):
        if unknown := [name for name in node.inputs if name and name not in operands]:
            raise _refusal(node, f"nothing before it yields its input {unknown[0]!r}")
        inputs = [operands[name] if name else None for name in node.inputs]
        if _is_for_host(node, inputs):
            host_nodes.append(node)
            operands.update(dict.fromkeys(node.outputs, OnHost()))
        else:
            operands.update(zip(node.outputs, _apply(node, inputs), strict=False))

    results = {name: step for name in graph.outputs if isinstance(step := operands.get(name), Step)}
    steps = in_order(list(results.values()))
    lookups = [step for step in steps if isinstance(step, Lookup)]
    layers = [step for step in steps if isinstance(step, Attend)]
    if len({step.ids for step in lookups}) != 1 or not layers:
        raise CheckpointError(
            "the graph is not a decoder; expected token ids that lead through GroupQueryAttention to an "
            "output, or a single GroupQueryAttention node"
        )
    presents = {name for layer in layers for name in layer.node.outputs[1:]}
    if strays := graph.outputs.keys() - results.keys() - presents:
        raise CheckpointError(
            f"the graph's output {min(strays)!r} is neither a row for each token nor a cache"
        )
    smallest = min(lookups, key=lambda step: step.table.outputs)
    return LoweredGraph(Host(graph, host_nodes), steps, results, smallest, layers, _pruned_head(steps))


def _pruned_head(steps: list[Step]) -> list[Step]:
    head = list(itertools.dropwhile(lambda step: not isinstance(step, LastToken), steps))
    for step in head[1:]:
        if isinstance(step, Lookup | Rotate | Attend) or not set(step.inputs) <= set(head):
            raise CheckpointError(
                "the graph needs every token after it has picked the last; expected only a head there"
            )
    return head


def _with_swish(nodes: list[Node]) -> list[Node]:
    """Exporters spell it x * Sigmoid(x)."""
    sigmoids = {node.output(0): node.input(0) for node in nodes if node.op == "Sigmoid"}

    def rewrite(node: Node) -> Node:
        for x, other in ((node.input(0), node.input(1)), (node.input(1), node.input(0))):
            if node.op == "Mul" and sigmoids.get(other) == x:
                return Node("Swish", node.name, (x,), node.outputs, {})
        return node

    return [rewrite(node) for node in nodes]


def _is_for_host(node: Node, inputs: list[Operand]) -> bool:
    if node.op not in HOST_RULES or any(isinstance(operand, Step | Runs | Picked) for operand in inputs):
        return False
    reads_weights = bool(inputs) and isinstance(inputs[0], Constant) and len(inputs[0].shape) > 1
    return not (reads_weights and node.op in RULES)


def _apply(node: Node, inputs: list[Operand]) -> list[Operand]:
    if (rule := RULES.get(node.op)) is None:
        raise _refusal(node, "it is supported for lengths, not for hidden states")
    if objections := list(rule.objections(node)):
        raise _refusal(node, f"it has {', '.join(objections)}")
    try:
        results = rule.apply(node, *inputs)
    except (ValueError, ZeroDivisionError) as error:
        raise _refusal(node, one_line(error)) from error
    except (TypeError, LookupError) as error:
        raise _refusal(node, "an input or an attribute that it requires is missing") from error
    return results if isinstance(results, list) else [results]


def _refusal(node: Node, reason: str) -> CheckpointError:
    return CheckpointError(
        f"Sennit can't lower the {node.op} node {node.name!r}: {reason}. Export with the builder's defaults."
    )
