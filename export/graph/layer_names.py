"""Keeps the name of the user's layer on each node, so that a message can name that layer.

A node of the layer `encoder` is named `/encoder/...`, as PyTorch's older exporter names it.
"""

import ast
import itertools

import onnx_ir as ir

_SCOPES = "pkg.torch.onnx.name_scopes"  # The modules around a node, and then the node itself.
_ROOT = "model"  # The attribute under which export traces a module.


def name_nodes_by_layer(model: ir.Model) -> None:
    """Copies each node's innermost module from the exporter's notes into its name."""
    for node in model.graph.all_nodes():
        try:
            layer = str(ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))[-2])
        except (ValueError, SyntaxError, LookupError, TypeError):
            continue
        if layer not in ("", _ROOT) and not layer.startswith("_empty"):
            node.name = f"/{layer.removeprefix(f'{_ROOT}.')}/{node.name}"


def layer_of(node: ir.Node) -> str:
    """Returns words for a node in a message, such as "the layer `encoder`"."""
    if path := _path(node):
        return f"the layer `{path}`"
    return f"the {node.op_type} node `{node.name or node.outputs[0].name}`"


def place_of(node: ir.Node) -> str:
    """As `layer_of`, but places a node that is in no layer by the nearest layer before it."""
    found = [node]
    for earlier in found:
        if _path(earlier):
            after = "" if earlier is node else f"the {node.op_type} after "
            return after + layer_of(earlier)
        found += [each for each in earlier.predecessors() if each not in found]
    return layer_of(node)


def _path(node: ir.Node) -> str:
    name = node.name or ""
    if not name.startswith("/") and "body" in node.attributes:  # A loop is known by its cell.
        return next(filter(None, map(_path, node.attributes["body"].as_graph())), "")
    scopes = name.split("/")[1:-1] if name.startswith("/") else []
    # An item of a container repeats the container's name, as in `/front/front.0/Conv`.
    pairs = itertools.pairwise([*scopes, ""])
    return ".".join(outer for outer, inner in pairs if not inner.startswith(f"{outer}."))
