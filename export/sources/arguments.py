"""Converts between a module's nested arguments and results and a graph's flat, named tensors.

`forward` may take and return any nesting of tuples, dicts and dataclasses. Each array
in the example becomes an input named after its path, and so does each list of rows or packed
sequence, with another for its lengths. Any other leaf, such as a flag or a scalar, is a constant.
"""

import contextlib
import copy
import dataclasses
import inspect
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent
from torch.distributions.utils import lazy_property
from torch.nn.utils import rnn

from rnnx.export.parity.probes import Feed
from rnnx.export.sources.row_lists import Form, RowListOps, as_rows, form_of
from rnnx.export.tracing.control_flow.results import as_result, is_numbers
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array

_log = logging.getLogger("rnnx")

_Path = tuple[str | int, ...]


@dataclass(frozen=True)
class InputSlot:
    """A graph input, and the form in which the module expects it."""

    name: str
    kind: type  # Tensor, ndarray, list or tuple.
    dtype: torch.dtype


class _Attributes(dict[str, Any]):
    """The attributes of an object that holds arrays, such as a batch. Export reads it as a dict."""

    def __init__(self, owner: Any) -> None:
        super().__init__({name: value for name, value in vars(owner).items() if name[0] != "_"})
        self.owner = owner


class Arguments:
    """The structure of one example call, which can be repeated with other tensors."""

    def __init__(
        self,
        module: nn.Module,
        example: Any,
        method: str,
        lists: Mapping[_Path, InputSlot | None] | None = None,
    ) -> None:
        """`lists` has the path of each list of rows, and its lengths' input if that is settled.

        By default, the lists of rows are those whose items differ in length.
        """
        bound = _bind(module, method, example)
        self._method, self._signature, given = method, bound.signature, dict(bound.arguments)
        # Beside an array, an object is a constant: it is more often a configuration than a batch.
        if not any(_is_input(leaf) for _, leaf in _leaves(given, (), _is_input)):
            given = {name: _opened(value) for name, value in given.items()}
        self._given = given
        whole = dict(_leaves(given, (), _is_input))
        rows = {path: found for path, leaf in whole.items() if (found := as_rows(leaf))}
        # A list of equal arrays may be rows too, or states; only running the module can tell.
        self.lists_alone = list(rows) if not any(map(_is_array, whole.values())) else []
        packed = [path for path in rows if isinstance(whole[path], rnn.PackedSequence)]
        ragged = [p for p, found in rows.items() if p in packed or len(set(map(len, found))) > 1]
        rows = {path: rows[path] for path in (ragged if lists is None else lists) if path in rows}
        leaves: dict[_Path, Any] = {}
        for path, leaf in whole.items():
            if path in rows:
                leaves[path] = rnn.pad_sequence(rows[path], batch_first=True)
            else:
                leaves.update(_leaves(leaf, path, _is_array))
        arrays = {path: leaf for path, leaf in leaves.items() if _is_array(leaf)}
        # A scalar is a setting that all rows share, unless it comes first, as one token may.
        for path in [path for path, leaf in arrays.items() if getattr(leaf, "ndim", 1) == 0]:
            if path != next(iter(arrays)):
                leaves[path] = arrays.pop(path).item()
        if not arrays:
            raise InputError(f"the example holds no tensor; give the arguments of `{method}`")
        self._inputs: dict[_Path, InputSlot] = {}
        self.numbers = {path: leaf for path, leaf in leaves.items() if type(leaf) in (int, float)}
        plain = bool | int | float | str | None
        self.constants = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, plain)}
        self._sizes: dict[_Path, tuple[str, int]] = {}  # Numbers that equal an input axis's size.
        self.example: Feed = {}
        self._fixed: Feed = {}
        for (path, leaf), name in zip(arrays.items(), _names(arrays, ()), strict=True):
            tensor = torch.as_tensor(leaf).detach().cpu()
            if tensor.is_complex() or tensor.layout != torch.strided or not tensor.numel():
                raise InputError(f"the example's {name} is empty, complex or sparse; give it dense")
            kind = Tensor if isinstance(leaf, Tensor) else type(leaf)
            self._inputs[path] = InputSlot(name, kind, tensor.dtype)
            self.example[name] = tensor.to(graph_dtype(tensor.dtype)).numpy().copy()
        self.lists: dict[_Path, tuple[InputSlot, Form]] = {}  # Each has its lengths' input.
        self.known_axes: dict[str, str] = {}  # These have the form of the `axes` option.
        for path, found in rows.items():
            lengths = np.array(list(map(len, found)))
            self._add_list(path, lengths, form_of(whole[path]), (lists or {}).get(path))

    def like(self, module: nn.Module, example: Any) -> "Arguments":
        """Returns the structure of another call, which has this one's form."""
        return Arguments(module, example, self._method, {p: s for p, (s, _) in self.lists.items()})

    def fix(self, names: Sequence[str]) -> None:
        """Makes these inputs constants: every call gets the example's own values for them."""
        self._inputs = {p: slot for p, slot in self._inputs.items() if slot.name not in names}
        self._fixed = {name: self.example[name] for name in names}

    def fixed_numbers(self) -> dict[str, float]:
        """Returns the numeric arguments that the graph fixes, by name."""
        fixed = {
            str(p[0]): v for p, v in self.numbers.items() if len(p) == 1 and p not in self._sizes
        }
        return {name: value for name, value in fixed.items() if math.isfinite(value)}

    def _add_list(self, path: _Path, lengths: Array, form: Form, slot: InputSlot | None) -> None:
        """Adds a list's lengths as an input, unless it shares an earlier list's time axis."""
        name = self._inputs[path].name
        slots = list(dict.fromkeys(slot for slot, _ in self.lists.values()))
        equal = (each for each in slots if np.array_equal(self.example[each.name], lengths))
        if (slot := slot or next(equal, None)) is None:
            wanted = f"{name}_lengths" if slots or "lengths" in self.example else "lengths"
            slot = InputSlot(_names([(wanted,)], self.example)[0], Tensor, torch.int64)
        if not np.array_equal(self.example.setdefault(slot.name, lengths), lengths):
            raise InputError(
                f"the rows of {name} are as long as another list's in one example and not in "
                "another; give an example in which their lengths differ"
            )
        slots.append(slot)
        axis = f"time{slots.index(slot) + 1}" if slots.index(slot) else "time"
        self.known_axes |= {name: f"batch,{axis}", slot.name: f"lengths:{axis}"}
        self.lists[path] = slot, form

    def find_sizes(self, others: Sequence["Arguments"]) -> None:
        """Ties each number like `seq_len` to the axis that it follows in the other examples."""
        axes = [(name, axis) for name, array in self.example.items() for axis in range(array.ndim)]
        for path, number in self.numbers.items():
            fitting = [
                (name, axis)
                for name, axis in axes
                if all(a.numbers.get(path) == a.example[name].shape[axis] for a in (self, *others))
            ]
            title = ".".join(map(str, path))
            if any(other.numbers.get(path) != number for other in others):
                if not fitting:
                    raise InputError(
                        f"the example's {title} changes with its shape, and a graph would fix it; "
                        "work it out in the module, from x.size(), or make it a tensor"
                    )
                self._sizes[path] = fitting[0]
            elif fitting and not others:
                _log.warning(
                    "%s is fixed in the graph at %s. If it is the size of %s, give the example as "
                    "a function of (batch, time)",
                    *(title, number, fitting[0][0]),
                )

    def feed_of(self, module: nn.Module, arguments: Any) -> Feed:
        """Returns the tensors of another call, whose other arguments must equal the example's."""
        other = self.like(module, arguments)
        parameters = self._signature.parameters
        defaults: dict[_Path, Any] = {(name,): each.default for name, each in parameters.items()}
        for path in (self.constants.keys() | other.constants.keys()) - self._sizes.keys():
            fixed, found = (a.constants.get(path, defaults.get(path)) for a in (self, other))
            if fixed != found:
                raise InputError(
                    f"its {'.'.join(map(str, path))} is {found!r}, and the graph fixes that at the "
                    f"example's {fixed!r}; give the same in both"
                )
        for name, values in self._fixed.items():
            if not np.array_equal(values, other.example.pop(name, ())):
                raise InputError(
                    f"its {name} differs from the example's, at which the graph fixes it; "
                    "give the same in both"
                )
        return other.example

    def call(
        self, module: nn.Module, tensors: Mapping[str, Any], value_of: Callable[[InputSlot], Any]
    ) -> Any:
        """Calls the module with `value_of` each input slot, and sizes taken from `tensors`."""

        def rebuilt(value: Any, path: _Path) -> Any:
            if path in self.lists:
                lengths, form = self.lists[path]
                return form(value_of(self._inputs[path]), value_of(lengths))
            if path in self._inputs:
                return value_of(self._inputs[path])
            if path in self._sizes:
                name, axis = self._sizes[path]
                return tensors[name].shape[axis]
            if not any(known[: len(path)] == path for known in (*self._inputs, *self._sizes)):
                return value.owner if isinstance(value, _Attributes) else value
            parts = {key: rebuilt(part, (*path, key)) for key, part in _children(value)}
            if dataclasses.is_dataclass(value) and not isinstance(value, type):
                return dataclasses.replace(value, **{str(k): v for k, v in parts.items()})
            if hasattr(type(value), "_fields"):
                return type(value)(*parts.values())
            if isinstance(value, _Attributes):
                vars(owner := copy.copy(value.owner)).update(parts)
                return owner
            return type(value)(parts if isinstance(value, Mapping) else parts.values())

        arguments = rebuilt(self._given, ())
        bound = inspect.BoundArguments(self._signature, arguments)
        # Calling the module itself, and not `forward`, also runs its hooks.
        function = module if self._method == "forward" else attrgetter(self._method)(module)
        with (
            RowListOps()
            if self.lists and torch.compiler.is_exporting()
            else contextlib.nullcontext()
        ):
            return function(*bound.args, **bound.kwargs)

    def results(self, returned: Any) -> dict[str, Tensor]:
        """Flattens what `forward` returned into named tensors. Packed ones become batch-first."""
        leaves = dict(_results(_opened(returned), ()))
        if not leaves:
            raise InputError("the module returns no tensor; make `forward` return its results")
        paths = [p if p and isinstance(p[0], str) else ("output", *p) for p in leaves]
        results = {}
        for name, leaf in zip(_names(paths, self.example), leaves.values(), strict=True):
            if isinstance(leaf, rnn.PackedSequence):
                leaf, _ = rnn.pad_packed_sequence(leaf, batch_first=True)
            leaf = as_result(leaf) if is_numbers(leaf) else leaf
            if not isinstance(leaf, Tensor):
                raise InputError(
                    f"the module's result {name} is a Python {type(leaf).__name__}, and a graph "
                    "gives only tensors; return a tensor, and convert it after the call"
                )
            results[name] = leaf
        return results


def graph_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_floating_point:
        return torch.float32
    return dtype if dtype in (torch.int64, torch.bool) else torch.int32


def as_argument(slot: InputSlot, values: Array, floats: torch.dtype) -> Any:
    tensor = torch.tensor(values, dtype=floats if slot.dtype.is_floating_point else slot.dtype)
    if slot.kind is Tensor:
        return tensor
    return tensor.numpy() if slot.kind is np.ndarray else slot.kind(tensor.tolist())


def _signature(module: nn.Module, method: str) -> inspect.Signature:
    """Returns the signature of a method, which may be a submodule's, as `encoder.infer` is."""
    function = None
    with contextlib.suppress(AttributeError):
        function = attrgetter(method)(module)
    function = function.forward if isinstance(function, nn.Module) else function
    if not callable(function) or getattr(function, "__func__", None) is nn.Module.forward:
        kind = type(module)
        own = [n for n in dir(kind) if callable(getattr(kind, n)) and n[0] != "_"]
        own = [n for n in own if getattr(kind, n) is not getattr(nn.Module, n, None)]
        raise InputError(
            f"{kind.__name__} has no method {method}; name the one to export with --method or "
            f"method=. It has {', '.join(own) or 'none'}"
        )
    return inspect.signature(function)


def _bind(module: nn.Module, method: str, example: Any) -> inspect.BoundArguments:
    signature = _signature(module, method)
    try:
        if isinstance(example, Mapping):
            return signature.bind(**example)
        several = isinstance(example, tuple | list) and not isinstance(example, rnn.PackedSequence)
        return signature.bind(*example if several else [example])
    except TypeError as error:
        try:  # `forward` may take the whole tuple or dict as its one argument.
            return signature.bind(example)
        except TypeError:
            raise InputError(
                f"the example does not fit {method}{signature} ({error}); "
                "give a tuple of its arguments, or a dict of them by name"
            ) from error


def _is_array(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(type(v) is int or isinstance(v, np.integer) for v in value)
    return isinstance(value, Tensor | np.ndarray)


def _is_input(value: Any) -> bool:
    return _is_array(value) or bool(as_rows(value))


def _children(value: Any) -> list[tuple[str | int, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list) and not isinstance(value, rnn.PackedSequence):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return []


def _opened(value: Any) -> Any:
    """Returns the attributes of a plain object that holds arrays, and any other value as it is."""
    if callable(value) or isinstance(value, Tensor | Distribution) or _children(value):
        return value
    attributes = _Attributes(value) if hasattr(value, "__dict__") else {}
    held = (leaf for _, leaf in _leaves(attributes, (), _is_array))
    return (
        attributes
        if any(isinstance(x, Tensor | np.ndarray | Distribution) for x in held)
        else value
    )


def _results(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """Yields each leaf of a result. A distribution gives the parameters that it has at hand."""
    for place, leaf in _leaves(value, path, is_numbers):
        if isinstance(leaf, Independent):
            yield from _results(leaf.base_dist, place)
        elif isinstance(leaf, Distribution) and leaf.arg_constraints:
            for name in leaf.arg_constraints:
                if name in vars(leaf) or not isinstance(getattr(type(leaf), name), lazy_property):
                    yield (*place, name), getattr(leaf, name)
        elif leaf is not None:
            yield place, leaf


def _leaves(value: Any, path: _Path, is_leaf: Callable[[Any], bool]) -> Iterator[tuple[_Path, Any]]:
    if is_leaf(value) or not (parts := _children(value)):
        yield path, value
        return
    for key, part in parts:
        yield from _leaves(part, (*path, key), is_leaf)


def _names(paths: Iterable[_Path], taken: Iterable[str]) -> list[str]:
    """Names each path by its last key and following indices, or in full if that is not unique."""
    paths, used = list(paths), set(taken)
    last = [max(i for i, key in enumerate(path) if isinstance(key, str)) for path in paths]
    short = ["_".join(map(str, path[i:])) for path, i in zip(paths, last, strict=True)]
    names = []
    for path, name in zip(paths, short, strict=True):
        name = name if short.count(name) == 1 else "_".join(map(str, path))
        while name in used or not name:
            name += "_out"
        used.add(name)
        names.append(name)
    return names
