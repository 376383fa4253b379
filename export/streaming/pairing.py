"""Finds which output feeds which input, in a model that passes its own states.

Names decide nothing. A model with a time axis has a whole run that a pairing must reproduce, so
this module only proposes pairings for it. Without a time axis there is nothing to reproduce, and a
pairing is taken only if running the graph shows where each state goes.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.layer import RECURRENT
from rnnx.export.graph.recording import Obstacle, recorder
from rnnx.export.parity.probes import Feed
from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.errors import InputError

Pair = tuple[str, str]  # An input, and an output that may be its next value.

_LARGE = 1e6


def fitting_pairs(manifest: Manifest) -> list[Pair]:
    """Returns the inputs and outputs that have the same type and shape, and no time axis."""
    pairs = itertools.product(manifest.inputs, manifest.outputs)
    return [(given.name, result.name) for given, result in pairs if _fits(given, result)]


def check_stated(manifest: Manifest, stated: Mapping[str, str]) -> None:
    """Raises `InputError` unless the user's `state` option names tensors that can be paired."""
    inputs, outputs = ({s.name: s for s in specs} for specs in (manifest.inputs, manifest.outputs))
    for given, result in stated.items():
        for name, kind, specs in (given, "input", inputs), (result, "output", outputs):
            if name not in specs:
                raise InputError(
                    f"state names {name}, which is not an {kind} of the model; "
                    f"its {kind}s are {', '.join(specs)}"
                )
        if not _fits(first := inputs[given], second := outputs[result]):
            raise InputError(
                f"{result} ({second.dtype} {second.shape_text}) cannot be the next value of "
                f"{given} ({first.dtype} {first.shape_text}); pair a state with an output of its "
                "own type and shape, which has no time axis"
            )
    if len(set(stated.values())) < len(stated):
        raise InputError("state gives one output to several inputs; give each its own")
    if len(stated) == len(manifest.data_inputs):
        raise InputError("state names every input, and leaves none for a stream's data")


def proposals(manifest: Manifest, first: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yields `first`, and then every pairing that fits, from the one that keeps the order on."""
    fits = fitting_pairs(manifest)
    inputs = list(dict.fromkeys(given for given, _ in fits))

    def extended(pairs: dict[str, str], rest: list[str]) -> Iterator[dict[str, str]]:
        if not rest:
            yield pairs
            return
        for given, result in fits:
            if given == rest[0] and result not in pairs.values():
                yield from extended(pairs | {given: result}, rest[1:])
        yield from extended(pairs, rest[1:])

    yield from filter(None, extended(first, [name for name in inputs if name not in first]))
    if first:
        yield from filter(None, extended({}, inputs))


class Dataflow:
    """What running a graph shows of where each input's values go."""

    def __init__(self, model: ir.Model, manifest: Manifest, feed: Feed) -> None:
        self._manifest, self._fits, self._run = manifest, fitting_pairs(manifest), recorder(model)
        self._feed, self._values = feed, self._run(feed)
        # An output that only repeats a later one, as a one-step LSTM's does, is no further choice.
        self._fits = [
            (given, result)
            for index, (given, result) in enumerate(self._fits)
            if not any(
                other == given and np.array_equal(self._values[result], self._values[later])
                for other, later in self._fits[index + 1 :]
            )
        ]
        self._linked = {pair for node in model.graph for pair in self._linked_by(node)}
        self._carried: set[Pair] = set()
        self._dependent: set[Pair] = set()
        self._copied: set[str] = set()  # Some of their values move on unchanged, as in a cache.
        for name in dict.fromkeys(given for given, _ in self._fits):
            self._follow(name)

    def evident(self) -> dict[str, str]:
        """Returns the pairs that the graph leaves no doubt about."""
        first, *others = (spec.name for spec in self._manifest.data_inputs)
        # A frame may have the shape of the output that is made from it, as in noise suppression.
        is_frame = not others or any(given != first for given, _ in self._fits)
        pairs = _unique_choices({}, self._linked)
        carried = {pair for pair in self._carried if not (is_frame and pair[0] == first)}
        pairs = _unique_choices(pairs, carried)
        # Any output may depend on any input, so that counts only beside other signs of a state.
        states = {spec.name for spec in self._manifest.inputs if spec.role == "state"}
        states |= self._copied
        states |= {given for given, result in self._fits if result in pairs.values() or not pairs}
        free = [(g, r) for g, r in self._open(pairs) if not (is_frame and g == first)]
        dependent = {
            (given, result)
            for given, result in self._dependent.intersection(free)
            if given in states
            and sum(g == given for g, _ in free) == sum(r == result for _, r in free)
        }
        return _unique_choices(pairs, dependent)

    def decided(self) -> dict[str, str]:
        """Returns the evident pairs, or raises `Obstacle` if an input may still be a state."""
        pairs, names = self.evident(), [spec.name for spec in self._manifest.data_inputs]
        rest = [name for name in names if name not in pairs]
        shapes = {given for given, result in self._fits if result in pairs.values()}
        doubtful = [g for g, _ in self._open(pairs) if g != names[0] or g in shapes]
        if not rest or (doubtful and len(rest) > 1):
            raise Obstacle(
                "it is not clear which output, if any, is the next value of "
                f"{(doubtful or names)[0]}; export it with state= or --state INPUT=OUTPUT"
            )
        if not pairs:
            raise Obstacle("it has no time axis, and returns no state that it also takes")
        return pairs

    def check(self, stated: Mapping[str, str]) -> None:
        """Raises `InputError` if a stated pair goes against what the graph does with its input."""
        evident = _unique_choices(_unique_choices({}, self._linked), self._carried)
        for given, result in evident.items():
            chosen = stated.get(given, result)
            if not np.array_equal(self._values[chosen], self._values[result], equal_nan=True):
                raise InputError(
                    f"state pairs {given} with {stated[given]}, but the model carries {given} on "
                    f"in {result}; give {given}={result}"
                )

    def _open(self, pairs: dict[str, str]) -> list[Pair]:
        return [(g, r) for g, r in self._fits if g not in pairs and r not in pairs.values()]

    def _linked_by(self, node: ir.Node) -> Iterator[Pair]:
        """Yields the pairs of a recurrent node's first and last states, or of a cache of steps."""

        def of(value: ir.Value | None) -> np.ndarray | None:
            return self._values.get(str(value and value.name))

        def within(part: np.ndarray | None, whole: np.ndarray | None) -> bool:
            if part is None or whole is None or part.dtype.kind != "f":
                return False
            return bool(part.any() and np.isin(part, whole).all())

        if node.op_type in RECURRENT:
            steps, *finals = (of(value) for value in [*node.outputs, None, None][:3])
            if finals[0] is None and steps is not None:
                finals[0] = steps[-1]
            for initial, final in zip(map(of, node.inputs[5:7]), finals, strict=False):
                for given, result in self._fits:
                    if within(initial, self._feed[given]) and within(final, self._values[result]):
                        yield given, result
        elif node.op_type == "Concat":
            front, joined = of(node.inputs[0]), of(node.outputs[0])
            for given, result in self._fits:
                old, new = self._feed[given], self._values[result]
                if within(front, old) and within(new, joined) and not within(new, old):
                    yield given, result

    def _follow(self, name: str) -> None:
        """Makes half of an input's values very large, and sees where they show.

        A cell state passes its gate one element at a time, so they show in the same places of its
        next value. A product with weights would spread them, and an activation would bound them.
        """
        if (values := self._feed[name]).dtype.kind != "f":
            changed, chosen = values == 0, None
        else:
            chosen = (
                np.random.default_rng(0).permutation(values.size).reshape(values.shape) % 2 == 0
            )
            changed = np.where(chosen, _LARGE, values)
        try:
            outputs = self._run(self._feed | {name: changed.astype(values.dtype)})
        except Obstacle:
            return
        for pair in (pair for pair in self._fits if pair[0] == name):
            before, after = self._values[pair[1]], outputs[pair[1]]
            if not np.array_equal(before, after):
                self._dependent.add(pair)
            if chosen is not None and not chosen.all():
                if (after == _LARGE).any():
                    self._copied.add(name)
                large = np.abs(after) > 100 * (1 + np.abs(before).max())
                if large.any() and not large[~chosen].any():
                    self._carried.add(pair)


def _fits(given: TensorSpec, result: TensorSpec) -> bool:
    same = (given.dtype, given.shape) == (result.dtype, result.shape)
    return same and given.role in ("row", "state")


def _unique_choices(pairs: dict[str, str], choices: set[Pair]) -> dict[str, str]:
    """Adds each input that has one choice which no other input needs, until none is left."""
    free = sorted((g, r) for g, r in choices if g not in pairs and r not in pairs.values())
    only = [(g, r) for g, r in free if sum(other == g for other, _ in free) == 1]
    found = {g: r for g, r in only if sum(other == r for _, other in only) == 1}
    return _unique_choices(pairs | found, choices) if found else pairs
