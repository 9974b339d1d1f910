"""Which nodes of a graph run as one step."""

from typing import Any, NamedTuple

from ..backends.interface import Activation
from ..functional.norm import Norm
from .graph import Concatenation, Convolution, Graph, Identity, Node, Sum, Value

# In a pattern, each operation is the only reader of the one before it. The start of a pattern is
# also a pattern, so a match can grow one node at a time.
PATTERNS = (
    (Convolution,),
    (Convolution, Activation),
    (Convolution, Sum),
    (Convolution, Sum, Activation),
    (Convolution, Norm),
    (Convolution, Norm, Activation),
    (Convolution, Norm, Sum),
    (Convolution, Norm, Sum, Activation),
    (Norm,),
    (Norm, Activation),
    (Norm, Sum),
    (Norm, Sum, Activation),
    (Concatenation,),
)


class Match(NamedTuple):
    """The nodes of one step. A node that starts no pattern is a match by itself."""

    nodes: tuple[Node, ...]
    pattern: tuple[type, ...]  # the types of their operations, leaving out any `Identity`
    tensor_types: tuple[type, ...] | None  # those that all of the nodes take

    def find(self, kind: type) -> Any:
        """Its operation of this type, or None."""
        for node in self.nodes:
            if type(node.operation) is kind:
                return node.operation
        return None


def match_patterns(graph: Graph) -> list[Match]:
    """The longest matches that cover the graph, in the order of their last nodes."""
    readers, producers = graph.readers(), {node.output: node for node in graph.nodes}
    growing: dict[Value, Match] = {}  # by their outputs, in the order of their last nodes
    for node in graph.nodes:
        operand = _fused_operand(node, readers, producers)
        longer = None
        if operand in growing and len(readers[operand]) == 1:
            longer = _extended(growing[operand], node)
        if longer is None:
            growing[node.output] = Match((node,), (type(node.operation),), node.tensor_types)
        else:
            del growing[operand]
            growing[node.output] = longer
    return list(growing.values())


def _extended(match: Match, node: Node) -> Match | None:
    kind = type(node.operation)
    pattern = match.pattern if kind is Identity else (*match.pattern, kind)
    tensor_types = match.tensor_types and tuple(
        each for each in match.tensor_types if each in (node.tensor_types or ())
    )
    if pattern not in PATTERNS or pattern == (Concatenation,) or tensor_types == ():
        return None
    return Match((*match.nodes, node), pattern, tensor_types)


def _fused_operand(node: Node, readers: dict[Value, Any], producers: dict[Value, Node]) -> Value:
    """The input whose step a node may join, or -1.

    A sum joins the step of the operand that is computed last. The other is ready by then, so no
    layer of a container has to wait for a later one, which might change its input.
    """
    if not isinstance(node.operation, Sum):
        return node.inputs[0] if node.inputs else -1
    first, second = node.inputs
    if _computed_at(first, producers) > _computed_at(second, producers):
        return first
    is_private = (
        first in producers
        and len(readers[first]) == 1
        and isinstance(producers[first].operation, (Convolution, Norm))
    )
    # Unless nothing else can see the first operand, a sum in place must really overwrite it.
    return second if is_private or not node.operation.inplace else -1


def _computed_at(value: Value, producers: dict[Value, Node]) -> Value:
    """A number that orders values by when they are computed. The graph's inputs come first."""
    while value in producers and isinstance(producers[value].operation, Identity):
        value = producers[value].inputs[0]
    return value if value in producers else -1
