"""Gives one call that the file accepts: the user's example, with any missing inputs made up."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.layer import layers_in
from rnnx.export.parity.probes import Feed
from rnnx.export.sources.base import InputRejected
from rnnx.export.sources.onnx.reading import bundle_type, declared_type
from rnnx.export.sources.onnx.session import Session
from rnnx.export.sources.tracebacks import call_user_code
from rnnx.runtime.errors import InputError, first_line
from rnnx.runtime.inputs.ragged import Array

Shape = list[int | None]  # An input's declared sizes, with None for a dynamic axis.

# A convolution may need many steps, or an image a usual height.
_SIZES = (7, 32, 48, 64, 211, 512, 2003, 16000)
_FROZEN_ROWS = (2, 3, 4, 8, 16, 32, 64)  # A tracer may have left its batch size inside the graph.
_MOST_VALUES = 1 << 24
_HOW = "give example={%s}, or --example FILE.py:FUNCTION for a function that returns that dict"


def declared_shape(value: ir.Value) -> Shape | None:
    if value.shape is None:
        return None
    return [size if isinstance(size, int) and size > 0 else None for size in value.shape]


def given_inputs(graph: ir.Graph, example: Any) -> Feed:
    """Returns the example's arrays by name, checked against the declared types and shapes."""
    if example is None:
        return {}
    if callable(example):
        return _from_function(graph, example)
    inputs = {str(value.name): value for value in graph.inputs}
    needed = [name for name, value in inputs.items() if not value.is_initializer()]
    if not isinstance(example, Mapping):
        arguments = example if isinstance(example, tuple | list) else [example]
        if len(arguments) > len(needed):
            raise InputError(
                f"the example has {len(arguments)} arguments, and the file takes "
                f"{', '.join(needed)}; give a dict by those names"
            )
        example = dict(zip(needed, arguments, strict=False))
    if unknown := [name for name in example if name not in inputs]:
        raise InputError(f"the example names {unknown[0]}, and the file takes {', '.join(needed)}")
    return {
        name: _as_input(value, example[name]) for name, value in inputs.items() if name in example
    }


def scalars(graph: ir.Graph, given: Feed, per_row: Collection[str]) -> Feed:
    """Returns the value of each input, not among `per_row`, that is one setting for a call."""
    shapes = {str(value.name): declared_shape(value) for value in graph.inputs}
    # Beside a dynamic batch, an input of one element cannot hold a value for each row.
    batched = any(shape and shape.count(None) > 1 for shape in shapes.values())
    found, missing = {}, []
    for name, shape in shapes.items():
        shape = list(given[name].shape) if shape is None and name in given else shape
        if shape is None or name in per_row or not set(shape) <= ({1} if batched else set()):
            continue
        if name in given:
            found[name] = given[name]
        else:
            missing.append(name)
    if missing:
        raise InputError(
            f"the bundle fixes the scalar input {' and '.join(missing)} at a value that only you "
            f"know; {_how(missing, 'VALUE')}"
        )
    return found


def weights(model: ir.Model, given: Feed) -> Feed:
    """Returns the value of each input that is a recurrent node's weights."""
    found: Feed = {}
    for node in (layer.node for layer in layers_in(model)):
        values = [value for value in (*node.inputs[1:4], *node.inputs[7:]) if value]
        names = [str(value.name) for value in values if value in model.graph.inputs]
        if missing := [name for name in names if name not in given]:
            raise InputError(
                f"the {node.op_type} node takes its weights {', '.join(missing)} as inputs, and a "
                f"bundle holds its weights; {_how(missing, 'ARRAY')}"
            )
        found |= {name: given[name] for name in names}
    return found


def input_shapes(graph: ir.Graph, given: Feed) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for value in graph.inputs:
        name, shape = str(value.name), declared_shape(value)
        if shape is None and name not in given:
            raise InputError(f"the file declares no shape for {name}; {_how([name], 'ARRAY')}")
        shapes[name] = [None] * given[name].ndim if shape is None else shape
        if math.prod(size or 1 for size in shapes[name]) > _MOST_VALUES:
            raise InputError(f"{name} has over {_MOST_VALUES} values; export it with fewer rows")
    if not shapes:
        raise InputError("all of the file's inputs are scalars or weights, so it takes no rows")
    return shapes


def accepted_call(session: Session, graph: ir.Graph, shapes: dict[str, Shape], given: Feed) -> Feed:
    """Returns `given`, with ones for the other inputs at the first sizes that the graph takes."""
    dtypes = {str(value.name): bundle_type(value).numpy() for value in graph.inputs}
    missing, failure, tried = [name for name in shapes if name not in given], "", set()
    for sizes in _guessed_shapes(shapes, given):
        key = tuple(tuple(sizes[name]) for name in missing)
        if key in tried or any(math.prod(shape) > _MOST_VALUES for shape in key):
            continue
        tried.add(key)
        ones = {n: given[n] if n in given else np.ones(sizes[n], dtypes[n]) for n in shapes}
        for feed in _with_lengths(ones, shapes, missing):
            try:
                if all(values.size for values in session.run(feed).values()):
                    return feed
            except InputRejected as error:
                failure = failure or str(error)
    failure = failure or "an output is empty"
    if not missing:
        raise InputError(f"the file fails on the example ({failure}); give inputs that it takes")
    raise InputError(
        f"the file fails on every input that export made up ({failure}); to show sizes and values "
        f"that it takes, {_how(missing, 'ARRAY')}"
    )


def _how(names: list[str], placeholder: str) -> str:
    return _HOW % ", ".join(f'"{name}": {placeholder}' for name in names)


def _from_function(graph: ir.Graph, function: Callable[..., Any]) -> Feed:
    """Calls an example function, with one row and a few steps if it takes `(batch, time)`."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        example = call_user_code("the example function, given (1, 64),", function, 1, 64)
    else:
        example = call_user_code("the example function", function)
    if callable(example) or example is None:
        raise InputError("the example function must return a dict of the file's inputs by name")
    return given_inputs(graph, example)


def _as_input(value: ir.Value, given: Any) -> Array:
    dtype, shape = declared_type(value).numpy(), declared_shape(value)
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
        if array.dtype.kind not in "biuf" or not array.size:
            raise TypeError(f"it holds {array.size} values of type {array.dtype}")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the example's {value.name} is not an array of numbers ({first_line(error)})"
        ) from error
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if not (np.isfinite(converted) if dtype.kind == "f" else converted == array).all():
        raise InputError(f"the example's {value.name} holds a value that is no finite {dtype}")
    if shape is not None and set(shape) <= {1} and array.size == 1:
        return converted.reshape([1] * len(shape))
    if shape is not None and (
        len(shape) != array.ndim
        or any(size not in (None, got) for size, got in zip(shape, array.shape, strict=True))
    ):
        declared = ", ".join(str(size or "?") for size in shape)
        raise InputError(
            f"the example's {value.name} has the shape {list(array.shape)}, and the file takes "
            f"[{declared}]; give a call that the file itself accepts"
        )
    return converted


def _guessed_shapes(shapes: dict[str, Shape], given: Feed) -> Iterator[dict[str, list[int]]]:
    """Yields sizes for the inputs, in which each dynamic axis is a number of steps or of rows."""
    dynamic = {n: [i for i, size in enumerate(s) if size is None] for n, s in shapes.items()}
    axes = {(name, axis) for name, own in dynamic.items() for axis in own}
    # The batch is guessed to be no axis, each input's first or second dynamic one, or all but one.
    guesses = [
        set(),
        {(name, own[0]) for name, own in dynamic.items() if own},
        {(name, own[:2][-1]) for name, own in dynamic.items() if own},
        *(axes - {(name, own[-1])} for name, own in dynamic.items() if own),
    ]
    shown = list(dict.fromkeys(given[name].shape[i] for name in given for i in dynamic[name]))
    pairs = itertools.chain(
        itertools.product(shown, shown),
        itertools.product([1], _SIZES),
        itertools.product(_FROZEN_ROWS, _SIZES[:2]),
    )
    for (rows, steps), batch in itertools.product(pairs, guesses):
        if batch or steps <= _SIZES[1] or all(len(own) < 2 for own in dynamic.values()):
            yield {
                name: [n or (rows if (name, i) in batch else steps) for i, n in enumerate(shape)]
                for name, shape in shapes.items()
            }


def _with_lengths(ones: Feed, shapes: dict[str, Shape], missing: list[str]) -> Iterator[Feed]:
    """An input of one integer a row may be lengths, so it holds the number of steps if it can."""
    counts = [name for name in missing if ones[name].ndim < 2 and ones[name].dtype.kind == "i"]
    sizes = [
        (declared is None, size)
        for name, values in ones.items()
        for axis, (declared, size) in enumerate(zip(shapes[name], values.shape, strict=True))
        if values.ndim > 1 and size > 1 and (declared is None or axis < 2)
    ]
    for steps in dict.fromkeys(size for _, size in sorted(sizes, reverse=True) if counts):
        for names in dict.fromkeys([tuple(counts), *((name,) for name in counts)]):
            yield ones | {name: np.full_like(ones[name], steps) for name in names}
    yield ones


def in_domain(session: Session, feed: Feed, made_up: Collection[str]) -> Feed:
    """Makes the floats positive samples, which probes then resemble, if negatives give NaN.

    The session must watch the recurrent nodes' inputs, since ONNX Runtime's hide a NaN.
    """
    rng = np.random.default_rng(0)
    noise = {
        name: np.asarray(rng.standard_normal(feed[name].shape), np.float32)
        for name in feed
        # One number a row may be lengths, which must stay whole.
        if name in made_up and feed[name].dtype.kind == "f" and feed[name].ndim > 1
    }
    with contextlib.suppress(InputRejected):
        if any(np.isnan(values).any() for values in session.values(feed | noise).values()):
            return feed | {name: np.abs(values) for name, values in noise.items()}
    return feed
