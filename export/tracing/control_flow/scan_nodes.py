"""Replaces the marker nodes of a traced graph with `Scan` nodes and plain ONNX operators.

The markers are these, and none is left afterwards:

    Enter(passes) -> index
    Carried(index, initial) -> the state at the start of a pass
    Exit(index, carried..., following..., collected...) -> final states..., stacked values...
    Take(x, at), Put(x, at, value): `Gather` along an axis, and its opposite
    Opaque(size): the size
    Growing(index): a tensor that a loop is still adding to, which nothing may read

A body is whatever depends on its `Enter`, so work that is the same in every pass stays outside.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rnnx.export.graph.emitter import Emitter
from rnnx.export.tracing.control_flow.context import MARKER_DOMAIN
from rnnx.export.tracing.control_flow.tensorrt_forms import suit_tensorrt
from rnnx.runtime.errors import InputError


def replace_markers(model: ir.Model) -> None:
    if model.opset_imports.pop(MARKER_DOMAIN, None) is None:
        return
    graph = model.graph
    _remove_dead_nodes(graph)
    suit_tensorrt(graph)
    if any(_markers(graph, "Growing")):
        raise InputError(
            "a loop reads the whole of a tensor that it lengthens with torch.cat, and a graph's "
            "loop keeps only the last piece. Make the tensor at its full size before the loop, "
            "and write each step into it"
        )
    for node in list(_markers(graph, "Exit")):  # An inner loop's comes before the outer one's.
        _make_scan(graph, node)
    if any(_markers(graph, "Enter")):
        raise InputError(
            "a value leaves a loop through a global variable or an object that export cannot "
            "follow. Keep it in a local variable, a list or an attribute of the module"
        )
    for node in [each for each in graph.all_nodes() if each.domain == MARKER_DOMAIN]:
        op = Emitter.replacing(node, "plain", ir.DataType.FLOAT)
        op.replace(node, [_plain(op, node)])
    RemoveUnusedNodesPass()(model)


def _markers(graph: ir.Graph, kind: str) -> Iterator[ir.Node]:
    return (node for node in graph if _is_marker(node, kind))


def _is_marker(node: ir.Node | None, kind: str) -> bool:
    return node is not None and (node.domain, node.op_type) == (MARKER_DOMAIN, kind)


def _reads(node: ir.Node) -> list[ir.Value]:
    """Returns the values that a node or any of its subgraphs takes."""
    inner = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    nodes = [node, *(each for graph in inner for each in graph.all_nodes())]
    return [value for each in nodes for value in each.inputs if value is not None]


def _remove_dead_nodes(graph: ir.Graph) -> None:
    """Removes what no output needs. An `Exit` keeps None in place of each unneeded input."""
    following: dict[ir.Value | None, ir.Value | None] = {}
    for node in _markers(graph, "Exit"):
        count = node.attributes.get_int("carried", 0)
        following |= dict(zip(node.inputs[1 : 1 + count], node.inputs[1 + count :], strict=False))
    needed, pending = set[ir.Value | None](), list[ir.Value | None](graph.outputs)
    while pending:
        if (value := pending.pop()) in needed or value is None:
            continue
        needed.add(value)
        if (node := value.producer()) is None:  # type: ignore[assignment]
            continue
        if _is_marker(node, "Exit"):
            count, place = node.attributes.get_int("carried", 0), value.index() or 0
            pending += [node.inputs[0], node.inputs[1 + place + count * (place >= count)]]
        else:
            pending += [*_reads(node), following.get(value)]
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            node.resize_inputs(0)
            graph.remove(node)
        elif _is_marker(node, "Exit"):
            count = node.attributes.get_int("carried", 0)
            keys = [*list(node.inputs[1 : 1 + count]) * 2, *node.outputs[count:]]
            for place, key in enumerate(keys, 1):
                if key not in needed:
                    node.replace_input_with(place, None)


def _dependents(graph: ir.Graph, start: ir.Node, end: ir.Node) -> list[ir.Node]:
    values, nodes = set(start.outputs), []
    for node in graph:
        if node is end:
            break
        if not values.isdisjoint(_reads(node)):
            values.update(node.outputs)
            nodes.append(node)
    return nodes


def _like(op: Emitter, value: ir.Value, new: ir.Value | None = None) -> ir.Value:
    """Returns a value of the same type and rank. The tracer's names of sizes are dropped."""
    new = new or op.new_value()
    new.type = value.type
    if value.shape is not None:
        new.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    return new


def _make_scan(graph: ir.Graph, end: ir.Node) -> None:
    index, count = end.inputs[0], end.attributes.get_int("carried", 0)
    assert index is not None
    start = index.producer()
    assert start is not None
    op, loop = Emitter.replacing(end, "loop", ir.DataType.FLOAT), start.attributes.get_int("loop")
    nodes = _dependents(graph, start, end)
    inside = {index, *(value for node in nodes for value in node.outputs)}
    pairs = zip(end.outputs[:count], end.inputs[1:], end.inputs[1 + count :], strict=False)
    states = [(final, now, then) for final, now, then in pairs if now and then]
    stacks = zip(end.outputs[count:], end.inputs[1 + 2 * count :], strict=True)
    collected = [(stack, value) for stack, value in stacks if value]

    # A tensor that each pass only writes a step of is filled once, after the loop.
    puts = [state for state in states if _is_only_filled(*state[1:], loop)]
    states = [state for state in states if state not in puts]
    for _, now, then in puts:
        put, initial = _producer(then), _producer(now).inputs[1]
        collected += [(op.new_value(), value) for value in put.inputs[1:] if value]
        for user, place in list(now.uses()):
            if user is not end:
                user.replace_input_with(place, initial)

    if not states:  # TensorRT's parser fails on a `Scan` that has none.
        unused = ir.node("Carried", [None, op.Identity(0.0)], domain=MARKER_DOMAIN).outputs[0]
        unused.dtype, unused.shape = ir.DataType.FLOAT, ir.Shape([])
        states = [(op.new_value(), unused, unused)]

    takes = [
        node
        for node in nodes
        if node.attributes.get_int("loop", -1) == loop and node.inputs[0] not in inside
    ]
    results = [then for _, _, then in states] + [value for _, value in collected]
    given = [now for _, now, _ in states] + [take.outputs[0] for take in takes]
    inputs = [_producer(now).inputs[1] for _, now, _ in states] + [t.inputs[0] for t in takes]
    axes = [take.attributes.get_int("axis", 0) for take in takes]
    directions = [take.attributes.get_int("backwards", 0) for take in takes]
    body = _needed(nodes, results, given)
    if not takes or index in results or any(index in _reads(node) for node in body):
        given, inputs = [*given, index], [*inputs, op.Range(0, start.inputs[0], 1)]
        axes, directions = [*axes, 0], [*directions, 0]

    inner = op.for_subgraph()
    outputs = [_like(inner, value, inner.Identity(value)) for value in results]
    arguments = [_like(inner, value) for value in given]
    for old, new in zip(given, arguments, strict=True):
        old.replace_all_uses_with(new)
    graph.remove(body)
    step = ir.Graph(arguments, outputs, nodes=[*body, *inner.nodes], name="step")
    attributes = {"body": step, "num_scan_inputs": len(axes), "scan_input_axes": axes}
    attributes |= {"scan_input_directions": directions} if any(directions) else {}
    finals = [final for final, _, _ in states] + [stack for stack, _ in collected]
    new_values = dict(zip(finals, op.node("Scan", inputs, attributes, len(finals)), strict=True))
    filled = iter(collected[len(collected) - 2 * len(puts) :])
    for final, now, then in puts:
        places, values = new_values[next(filled)[0]], new_values[next(filled)[0]]
        axis, rank = _producer(then).attributes.get_int("axis", 0), len(now.shape or ())
        at_rank = len(_producer(then).inputs[1].shape or ())  # type: ignore[union-attr]
        order = [0, *(1 + each for each in _index_first(axis, at_rank, rank))]
        values = op.Transpose(values, perm=order)
        new_values[final] = _scattered(op, _producer(now).inputs[1], axis, rank, places, values)
    op.replace(end, [new_values.get(value, value) for value in end.outputs])
    for node in reversed([start, *nodes]):
        if node.graph is graph and not any(_is_read(value) for value in node.outputs):
            node.resize_inputs(0)
            graph.remove(node)


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _needed(
    nodes: Sequence[ir.Node], results: Sequence[ir.Value], given: Sequence[ir.Value]
) -> list[ir.Node]:
    """Returns the nodes that compute the results from what is given."""
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if not (wanted - set(given)).isdisjoint(node.outputs):
            wanted.update(_reads(node))
            kept.append(node)
    return kept[::-1]


def _is_only_filled(now: ir.Value, then: ir.Value, loop: int | None) -> bool:
    """Returns whether a pass writes a step of its own, and reads no other."""
    put = then.producer()
    if put is None or put.attributes.get_int("distinct_in", -1) != loop or len(then.uses()) > 1:
        return False

    def is_own_step(node: ir.Node) -> bool:
        axes = (each.attributes.get_int("axis") for each in (node, put))
        return _is_marker(node, "Take") and node.inputs[1] is put.inputs[1] and len(set(axes)) == 1

    users = [node for node, _ in now.uses() if not _is_marker(node, "Exit")]
    return put.inputs[0] is now and all(node is put or is_own_step(node) for node in users)


def _index_first(axis: int, index_rank: int, rank: int) -> list[int]:
    """Returns the order of axes that moves those of a `Gather`'s index to the front."""
    own = range(axis, axis + index_rank)
    return [*own, *(each for each in range(rank - 1 + index_rank) if each not in own)]


def _scattered(
    op: Emitter, x: ir.Value | None, axis: int, rank: int, places: ir.Value | None, values: ir.Value
) -> ir.Value:
    order = _index_first(axis, 1, rank)
    written = op.ScatterND(op.Transpose(x, perm=order), op.Unsqueeze(places, [-1]), values)
    return op.Transpose(written, perm=[order.index(each) for each in range(rank)])


def _plain(op: Emitter, node: ir.Node) -> ir.Value:
    if node.op_type == "Opaque":
        return op.Identity(node.inputs[0])
    axis = node.attributes.get_int("axis", 0)
    if node.op_type == "Take":
        return op.Gather(*node.inputs, axis=axis)
    x, at, value = node.inputs
    assert at is not None
    rank, at_rank = len(node.outputs[0].shape or ()), len(at.shape or ())
    # An index with an axis of its own also gives a scalar's piece one.
    order = [0, *(1 + each for each in _index_first(axis, at_rank, rank))]
    values = op.Transpose(op.Unsqueeze(value, [0]), perm=order)
    return _scattered(op, x, axis, rank, op.Unsqueeze(at, [0]), values)
