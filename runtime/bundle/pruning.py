"""Cuts a graph down to some of its outputs, since ONNX Runtime always runs every node."""

from collections.abc import Iterator, Sequence

from rnnx.runtime.bundle.protobuf import all_fields, fields, header

# Field numbers in onnx.proto, of a model, a graph, a node, an attribute and a value.
_GRAPH = 7
_NODE, _GRAPH_OUTPUT = 1, 12
_INPUT, _OUTPUT, _OP_TYPE, _ATTRIBUTE = 1, 2, 4, 5
_SUBGRAPH = 6
_NAME = 1

# A second graph takes memory and time to load, which only the removal of one of these repays.
_COSTLY = b"Conv ConvTranspose Einsum GRU Gemm If LSTM Loop MatMul RNN Recurrence Scan".split()


def pruned(model: bytes, outputs: Sequence[str]) -> bytes | None:
    """Returns a graph with only these outputs, or None if it would save too little."""
    whole, kept = memoryview(model), {name.encode() for name in outputs}
    needed, saves = set(kept), False
    members = [each for graph in fields(whole, _GRAPH) for each in all_fields(graph)]
    parts = []
    for number, contents, encoded in reversed(members):  # Nodes are in topological order.
        member = contents or memoryview(b"")
        if number == _GRAPH_OUTPUT and kept.isdisjoint(map(bytes, fields(member, _NAME))):
            continue
        if number == _NODE:
            if needed.isdisjoint(map(bytes, fields(member, _OUTPUT))):
                saves |= any(op in _COSTLY for op in fields(member, _OP_TYPE))
                continue
            needed.update(filter(None, _reads(member)))
        parts.append(encoded)
    if not saves:
        return None
    others = [encoded for number, _, encoded in all_fields(whole) if number != _GRAPH]
    return b"".join([*others, header(_GRAPH, sum(map(len, parts))), *reversed(parts)])


def _reads(node: memoryview) -> Iterator[bytes]:
    """Yields the names that a node reads, with those that its subgraphs take from outside."""
    yield from map(bytes, fields(node, _INPUT))
    for graph in fields(node, _ATTRIBUTE, _SUBGRAPH):
        yield from map(bytes, fields(graph, _GRAPH_OUTPUT, _NAME))
        for inner in fields(graph, _NODE):
            yield from _reads(inner)
