"""Translates a TorchScript module into a Python one that calls the same operators.

PyTorch's exporter cannot trace TorchScript, and neither can a function mode see into it. Each
method becomes Python source with a line for each node of its graph, which then exports as any
module does, with its loops and branches.
"""

import collections
import functools
import itertools
import keyword
import linecache
import math
import operator
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnnx.export.tracing.control_flow.context import ACTIVE
from rnnx.export.tracing.control_flow.rewrite import rewritten
from rnnx.export.tracing.control_flow.state import UNBOUND

# TorchScript holds a dtype as its place in this list.
_DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool),
]
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%"}
_OPERATORS |= {"pow": "**", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"__and__": "&", "__or__": "|", "__xor__": "^"}
# Python for the operators on numbers and lists. `{all}` stands for all operands.
_ON_PLAIN_VALUES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    **{name: f"{name}({{all}})" for name in ("min", "max", "abs", "list", "str")},
    **{name: f"{{0}}.{name}({{1}})" for name in ("append", "extend", "pop")},
    **{name: f"list({{0}}.{name}())" for name in ("keys", "values", "items")},
    "neg": "-{0}",
    "sqrt": "math.sqrt({0})",
    "add_": "{0}.extend({1}) or {0}",
    "insert": "{0}.insert({1}, {2})",
    "reverse": "{0}.reverse()",
    "clear": "{0}.clear()",
    "copy": "{0}.copy()",
    "slice": "{0}[{1}:{2}:{3}]",
    "__getitem__": "{0}[{1}]",
    "TupleIndex": "{0}[{1}]",
    "__contains__": "{1} in {0}",
    "__range_length": "len(range({all}))",
    "__derive_index": "{1} + {0} * {2}",
}
_ON_ANY_VALUES = {
    **dict.fromkeys(["unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional"], "{0}"),
    **dict.fromkeys(["Enter", "Exit", "warn", "Print", "set_grad_enabled"], "None"),
    **dict.fromkeys(["Int", "IntImplicit"], "int({0})"),
    **dict.fromkeys(["Float", "FloatImplicit"], "float({0})"),
    **dict.fromkeys(["item", "ScalarImplicit"], "{0}.item()"),
    **{
        name: f"{{0}}.{name}"
        for name in ("device", "data", "is_cuda", "is_nested", "requires_grad")
    },
    **{name: f"{{0}}.{name}()" for name in ("dim", "numel", "tolist", "cpu")},
    "type": "{0}.type",
    "Bool": "bool({0})",
    "len": "len({0})",
    "shape": "list({0}.shape)",
    "dtype": "DTYPES.index({0}.dtype)",
    "layout": "None",
    "NumToTensor": "torch.tensor({0})",
    "ListConstruct": "[{all}]",
    "TupleConstruct": "({all})",
    "DictConstruct": "dict(zip([{all}][::2], [{all}][1::2]))",
    "ListUnpack": "{0}",
    "TupleUnpack": "{0}",
    "CreateObject": "types.SimpleNamespace()",
    "format": "'a check in the TorchScript failed: ' + {0}",
    "is_grad_enabled": "False",
    "is_scripting": "True",
    "__not__": "not {0}",
    "__is__": "same({0}, {1})",
    "__isnot__": "not same({0}, {1})",
}
_FILES = itertools.count()


def translations(module: nn.Module) -> dict[int, nn.Module]:
    """Returns a Python module for each outermost scripted one, by id, as `deepcopy`'s memo."""
    if isinstance(module, torch.jit.ScriptModule):
        return {id(module): _translated(module._c, {})}  # noqa: SLF001  It has no public name.
    return {k: v for child in module.children() for k, v in translations(child).items()}


def _functions(title: str, scripted: Sequence[Any]) -> dict[str, Any]:
    """Translates methods or functions, and keeps their source where a traceback finds it."""
    writer, file = _Writer(), f"TorchScript/{next(_FILES)}/{title}.py"
    source = "".join(f"{line}\n" for each in scripted for line in writer.method(each))
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), writer.globals)
    return {each.name: writer.globals[f"_{each.name}"] for each in scripted}


def patches() -> Iterator[tuple[Any, str, Any]]:
    """Yields the patch that makes a trace call the translation of a scripted function."""
    original: Any = torch.jit.ScriptFunction.__call__
    translated = functools.cache(lambda each: _functions(each.name, [each])[each.name])

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is None:
            return original(self, *args, **kwargs)
        with rewritten([function := translated(self)]):
            return function(*args, **kwargs)

    yield torch.jit.ScriptFunction, "__call__", call


def _translated(script: Any, copies: dict[int, Tensor]) -> nn.Module:
    """`copies` keeps a tensor that the module holds twice, as an LSTM does, one tensor."""
    name = script.qualified_name.rpartition(".")[2]
    names = [each for each in script._method_names() if not each.startswith("__")]  # noqa: SLF001
    methods = _functions(name, [script._get_method(each) for each in names])  # noqa: SLF001
    module: nn.Module = type(name, (nn.Module,), methods)()

    def copied(value: Any, kind: Any = torch.as_tensor) -> Any:
        if isinstance(value, torch.ScriptModule | torch.jit.ScriptModule):
            return _translated(getattr(value, "_c", value), copies)
        if isinstance(value, Tensor):
            return copies.setdefault(value._cdata, kind(value.detach().clone()))  # noqa: SLF001
        return type(value)(map(copied, value)) if type(value) in (list, tuple) else value

    parts = vars(torch._C)["_jit_debug_module_iterators"](script)  # noqa: SLF001
    for key, value in parts["named_parameters"]:
        module.register_parameter(key, copied(value, lambda t: nn.Parameter(t, False)))
    for key, value in parts["named_buffers"]:
        module.register_buffer(key, copied(value))
    for key, value in parts["named_attributes"]:
        if key not in module._parameters and key not in module._buffers:  # noqa: SLF001
            setattr(module, key, copied(value))
    return module


def _unsupported(kind: str) -> None:
    raise NotImplementedError(
        f"rnnx cannot translate TorchScript's {kind}; export the module that it was made from"
    )


class _Writer:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}  # The values that are not named by their number.
        self.globals: dict[str, Any] = {
            "__name__": "torchscript",
            **{"torch": torch, "math": math, "types": types, "same": operator.is_},
            **{"DTYPES": _DTYPES, "UNBOUND": UNBOUND, "unsupported": _unsupported},
        }

    def method(self, method: Any) -> list[str]:
        graph, given = method.inlined_graph, method.schema.arguments
        names = [each.name + "_" * keyword.iskeyword(each.name) for each in given]
        names = [name.replace(".", "_") for name in names]
        self._names = {v.unique(): name for v, name in zip(graph.inputs(), names, strict=True)}
        arguments = [
            f"{name}={self._constant(each.default_value)}" if each.has_default_value() else name
            for name, each in zip(names, given, strict=True)
        ]
        body = [*self._block(graph), f"return {self._list(graph.outputs())}"]
        return [f"def _{method.name}({', '.join(arguments)}):", *_indented(body)]

    def _constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, str):
            return f"({value!r})" if type(value) is int and value < 0 else repr(value)
        self.globals[name := f"CONSTANT{len(self.globals)}"] = value
        return f"{name}.copy()" if isinstance(value, list) else name

    def _name(self, value: Any) -> str:
        return self._names.get(value.unique(), f"v{value.unique()}")

    def _list(self, values: Any) -> str:
        return ", ".join(map(self._name, values))

    def _assigned(self, targets: Sequence[Any], values: Sequence[Any]) -> list[str]:
        return [f"{self._list(targets)} = {self._list(values)}"] if targets else []

    def _block(self, block: Any) -> list[str]:
        return [line for node in block.nodes() for line in self._statements(node)]

    def _statements(self, node: Any) -> Iterator[str]:
        kind, inputs, outputs = node.kind().partition("::")[2], [*node.inputs()], [*node.outputs()]
        if kind == "Constant":
            self._names[outputs[0].unique()] = self._constant(outputs[0].toIValue())
        elif kind == "Uninitialized":
            self._names[outputs[0].unique()] = "UNBOUND"
        elif kind == "If":
            for head, side in zip(
                [f"if {self._name(inputs[0])}:", "else:"], node.blocks(), strict=True
            ):
                yield head
                yield from _indented(
                    [*self._block(side), *self._assigned(outputs, [*side.outputs()])]
                )
        elif kind == "Loop":
            yield from self._loop(node)
        elif kind == "RaiseException":
            yield f"raise ValueError({self._name(inputs[0])})"
        elif kind == "SetAttr":
            yield f"setattr({self._name(inputs[0])}, {node.s('name')!r}, {self._name(inputs[1])})"
        elif kind == "_set_item":
            yield "{}[{}] = {}".format(*map(self._name, inputs))
        else:
            unpacks = len(outputs) > 1 or kind.endswith("Unpack")
            targets = f"[{self._list(outputs)}] = " if unpacks else f"{self._list(outputs)} = "
            yield (targets if outputs else "") + self._expression(node, kind, inputs)

    def _loop(self, node: Any) -> Iterator[str]:
        (most, starts, *initial), body = node.inputs(), next(node.blocks())
        (index, *carried), (goes_on, *following) = body.inputs(), body.outputs()
        lines = [*self._block(body), *self._assigned(carried, following)]
        if (test := self._name(goes_on)) != "True":
            lines += [f"if not {test}: break"]
        head = f"for {self._name(index)} in range({self._name(most)}):"
        if self._name(most) == str(2**63 - 1) and not index.uses():
            head = "while True:"
        yield from self._assigned(carried, initial)
        yield f"if {self._name(starts)}:"
        yield from _indented([head, *_indented(lines)])
        yield from self._assigned([*node.outputs()], carried)

    def _expression(self, node: Any, kind: str, inputs: list[Any]) -> str:
        given = list(map(self._name, inputs))
        on_tensors = any(value.type().kind() == "TensorType" for value in inputs[:2])
        is_list = bool(inputs) and inputs[0].type().kind() in ("ListType", "DictType", "TupleType")
        if kind == "GetAttr":
            return f"getattr({given[0]}, {node.s('name')!r})"
        if kind == "Int" and inputs[0].node().kind() == "prim::NumToTensor":  # A traced size.
            return self._name(inputs[0].node().input())
        if (
            kind == "TupleConstruct"
            and len(fields := _fields(node.output().type())) == len(given) > 0
        ):
            kind_name = self._constant(collections.namedtuple("Result", fields))
            return f"{kind_name}({', '.join(given)})"
        if kind == "isinstance":
            return f"isinstance({given[0]}, {self._constant(_python_types(node))})"
        if kind == "size":
            return f"{given[0]}.size({given[1]})" if given[1:] else f"list({given[0]}.shape)"
        if kind == "slice" and not is_list:
            x, axis, start, stop, step = given
            stop = "None" if stop == str(2**63 - 1) else stop
            return f"{x}[(*[slice(None)] * ({axis} % {x}.ndim), slice({start}, {stop}, {step}))]"
        plain = _ON_PLAIN_VALUES if is_list or not on_tensors else {}
        if text := _ON_ANY_VALUES.get(kind) or plain.get(kind):
            return text.format(*given, all="".join(f"{each}, " for each in given))
        if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
            return f"unsupported({node.kind()!r})"
        arguments = []
        for each, text in zip(torch._C.parse_schema(node.schema()).arguments, given, strict=False):  # noqa: SLF001
            if each.name == "dtype" and text != "None":
                text = f"DTYPES[{text}]"
            arguments.append(f"{each.name}={text}" if each.kwarg_only else text)
        # These take lists of symbolic sizes only as Python functions.
        owner = "torch" if kind in ("tensor", "as_tensor") else "torch.ops.aten"
        return f"{owner}.{kind}({', '.join(arguments)})"


def _fields(kind: Any) -> list[str]:
    """Returns the names in a named tuple's type, and none for a plain tuple's."""
    return re.findall(r"[(,] ?(\w+) :", str(kind.str())) if "NamedTuple" in kind.str() else []


def _python_types(node: Any) -> tuple[type, ...]:
    """Returns the types that an `isinstance` node tests for. Only its text shows them."""
    text = str(node).partition("types=[")[2].rpartition("](")[0]
    text = re.sub(r"\w+\[\]", "list", re.sub(r"\(.*\)", " tuple", text))
    kinds = (Tensor, int, float, bool, str, list, tuple, dict, type(None))
    return tuple(kind for kind in kinds if kind.__name__.lower() in text.lower())


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines or ["pass"]]
