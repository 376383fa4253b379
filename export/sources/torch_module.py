"""A user's PyTorch module as the model to export.

Export works on two private copies: one in float32, which is traced, and one in float64, which is
the parity reference. Both run under a function mode that keeps every tensor in that precision. A
module that insists on float32 is its own reference.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from rnnx.export.parity import layer_diff
from rnnx.export.parity.probes import Feed, Probe
from rnnx.export.sources.arguments import Arguments, InputSlot, as_argument, graph_dtype
from rnnx.export.sources.base import InputAxis, InputRejected, SourceModel
from rnnx.export.sources.copying import private_copy
from rnnx.export.sources.kept_state import Attributes, KeptState, attributes, differing
from rnnx.export.sources.known_values import KnownValues
from rnnx.export.sources.one_row import OneRow, unit_axis
from rnnx.export.sources.rows_alone import RowsAlone
from rnnx.export.sources.run_mode import RunMode
from rnnx.export.sources.tracebacks import call_user_code, describe_error
from rnnx.export.tracing.control_flow.observation import Observation, observe
from rnnx.export.tracing.trace import Forward, Trace
from rnnx.runtime.bundle.manifest import Limits, Manifest, Padding
from rnnx.runtime.errors import InputError

_log = logging.getLogger("rnnx")

# Rows and steps differ, so that axes can be told apart. A convolution may need more steps than 7.
_EXAMPLE_ROWS, _EXAMPLE_STEPS = 3, (7, 29, 211, 512, 2003, 16000)
_FLOAT32_TOLERANCE = 1e-5


class ModuleSource(SourceModel):
    tolerance = 1e-9
    _manifest: Manifest | None = None  # It describes the inputs that are being traced.
    _trace: Trace  # This made the graph that `graphs` last yielded.
    _alone: RowsAlone | None = None
    _widens = True  # Whether the module runs in float64.

    def __init__(
        self,
        module: nn.Module,
        origin: str,
        example: Any,
        method: str = "forward",
        pad_to: int | None = None,
    ) -> None:
        """Takes over `module`, which must come from `private_copy`."""
        self.name, self.origin = type(module).__name__, origin
        self._method = method
        self._float32, self._float64 = module.requires_grad_(False), private_copy(module)
        self._float64.double()
        embeddings = [part for part in module.modules() if isinstance(part, nn.Embedding)]
        self.pad_ids = [e.padding_idx for e in embeddings if e.padding_idx is not None]
        self._unflattened: dict[str, list[InputAxis]] = {}  # The input axes that split each output.
        self._left_out: set[str] = set()
        self._other_examples: list[Arguments] = []  # The example function's, at other shapes.
        self._one_row: OneRow | None = None  # This is set if the module takes one row a call.
        self._kept = KeptState({}, {}, {})
        fresh = attributes(module)
        if callable(example):
            self._use_example_function(example, [pad_to] if pad_to else _EXAMPLE_STEPS)
        else:
            self._use_example(example)
        self._arguments.find_sizes(self._other_examples)
        self.constants, self.known_axes = (
            self._arguments.fixed_numbers(),
            self._arguments.known_axes,
        )
        self._check_example(fresh)
        if self.batch_axes and self.may_hold_one_row():
            self.take_rows_singly("the module fails on a batch of more than one row")

    def run(self, feed: Feed, exact: bool = True) -> Feed:
        return self._run(feed, RunMode(exact))

    def measured_run(self, feed: Feed) -> tuple[Feed, int]:
        outputs = self._run(feed, mode := RunMode(exact=True))
        # A view or a function of a weight is as large as that weight, at any size of input.
        weights = {t.numel() for t in (*self._float64.parameters(), *self._float64.buffers())}
        return outputs, max(mode.sizes - weights, default=0)

    def to_feed(self, arguments: Any) -> Feed:
        """Returns the graph's inputs for another call that has the example's form."""
        feed = self._arguments.feed_of(self._float32, arguments)
        if self._kept.pairs:  # The call starts a stream, from a state of zeros.
            outputs = self._call(feed, RunMode(exact=False))
            feed |= {name: np.zeros_like(outputs[to]) for name, to in self._kept.pairs.items()}
        return self._one_row.batched(feed) if self._one_row else feed

    def may_hold_one_row(self) -> bool:
        if self._one_row or self._arguments.lists:
            return False
        if self.batch_axes:
            return all(self.example[name].shape[i] == 1 for name, i in self.batch_axes.items())
        self._run(self.example, mode := RunMode(exact=False))
        first = next(iter(self.example.values()))
        if (mode.rows - {1}) & set(first.shape):
            return False
        return first.ndim <= 2 or mode.rows == {1} or unit_axis(first) is not None

    def take_rows_singly(self, reason: str, unbatched: bool = False) -> None:
        example, known = self.example, self.batch_axes or {}
        if unbatched := unbatched or (
            not known and unit_axis(next(iter(example.values()))) is None
        ):
            reason = "the module takes one sequence, with no batch axis"
        self._one_row = rows = OneRow.of(example, self.run(example), known, unbatched)
        self.example, self.batch_obstacle = rows.batched(example), reason
        self.batch_axes = {name: axis or 0 for name, axis in rows.inputs.items()}
        if self.dynamic_axes is not None:
            self.dynamic_axes = {(n, i + (rows.inputs[n] is None)) for n, i in self.dynamic_axes}

    def fix_inputs(self, names: Sequence[str]) -> bool:
        if not set(names) < self._arguments.example.keys():
            return False
        for name, other in itertools.product(names, self._other_examples):
            # Random floats differ in each example, but integers that differ may follow its sizes.
            values = self.example[name]
            if values.dtype.kind != "f" and not np.array_equal(values, other.example[name]):
                return False
        self._arguments.fix(names)
        self.example = {name: v for name, v in self.example.items() if name not in names}
        return True

    def graphs(self, manifest: Manifest, probe: Probe) -> Iterator[ir.Model]:
        """Traces the module on a batch, and if that cannot be done, on one row."""
        failure, self._manifest = None, manifest
        if not self._one_row:
            try:
                yield from self._traces(self._forward, manifest, probe)
                if not self._arguments.lists:
                    return
                self.batch_obstacle = "the module's work on its list of rows mixes their steps"
            except InputError as error:
                failure, self.batch_obstacle = error, str(error).partition("\n")[0]
        rows = self._one_row or OneRow({spec.name: spec.batch_axis for spec in manifest.inputs})
        manifest = replace(manifest, limits=replace(manifest.limits, max_batch=1))
        try:
            yield from self._traces(rows.traced(self._forward, manifest.outputs), manifest, probe)
        except InputError as error:
            raise failure or error from error.__cause__

    def follow_values(self, probe: Probe, limits: Limits, frozen_time: bool) -> None:
        self._alone = None
        # A test of the lengths may hold for all valid rows. Deciding that needs only the inputs.
        specs, padding = list(probe.specs), Padding(True, None)
        self._manifest = Manifest(
            self.name, self.origin, "fp32", specs, [], limits, padding, None, None, built_in=False
        )
        if (seen := self._observed(probe)).follows_values:

            def trace(forward: Forward, limits: Limits) -> Trace:
                return Trace(self._float32, forward, probe, seen, frozen_time, limits=limits)

            arguments = self._forward, self.run, self._one_row, probe, limits
            self._alone = RowsAlone.if_needed(trace, *arguments)

    def check_traceable(self, probe: Probe, limits: Limits, frozen_time: bool) -> None:
        forward = self._one_row.traced(self._forward, []) if self._one_row else self._forward
        limits = replace(limits, max_batch=1) if self._one_row else limits
        seen = self._observed(probe)
        Trace(self._float32, forward, probe, seen, frozen_time, limits=limits).graph()

    def frozen_axis_message(self, axis: str, name: str, failure: str) -> str:
        cause = f"at another size the module fails with {failure}"
        if axis == "batch":
            return (
                f"{name} has no batch axis: {cause if failure else 'no axis holds separate rows'}. "
                "Each tensor that varies needs one, and the module must take its size from "
                "them, as in x.size(0); make any other tensor an attribute of the module. If the "
                f"example is one sequence, name its axes with no batch, as in --axes {name}=time"
            )
        return (
            f"{name} has no {axis} axis that can vary{f': {cause}' if failure else ''}. "
            "If the model is made for one length, export it with --pad-to"
        )

    def branch_shapes(self, manifest: Manifest) -> Iterator[tuple[str, int, dict[str, int]]]:
        return self._trace.branch_shapes(manifest.limits)

    def operations(self, feed: Feed) -> int:
        self._run(feed, mode := RunMode(exact=False))
        return mode.calls

    def recurrent_steps(self, feed: Feed) -> list[int]:
        self._run(feed, mode := RunMode(exact=False))
        return mode.steps

    def packed_lengths(self, feed: Feed) -> list[list[int]]:
        self._run(feed, mode := RunMode(exact=False))
        return mode.lengths

    def run_forward_only(self, feed: Feed) -> Feed:
        return self._run(feed, RunMode(exact=True, forward_only=True))

    def unflatten_output(self, output: str, probe: Probe) -> bool:
        spec = next(spec for spec in probe.specs if spec.role == "step")
        flat, first = self.run(probe.feed)[output], self.run(probe.take([0, 0]).feed)[output]
        time = probe.time["time"]
        if flat.shape[:1] != (probe.rows * time,):
            return False
        shorter = probe.masks["time"] & (np.arange(time) < time - np.arange(probe.rows)[:, None])
        ragged = replace(probe, masks=probe.masks | {"time": shorter}).filled().feed
        if self.accepts(ragged) and len(self.run(ragged)[output]) != len(flat):
            raise InputError(
                f"the output {output} is packed data, whose rows cannot be told apart; return the "
                "PackedSequence itself, or unpack it with pad_packed_sequence"
            )
        # If rows come first, the first `time` entries depend on row 0 alone.
        batch_first = np.allclose(flat[:time], first[:time], 1e-6, 1e-6)
        axes = [(spec.name, spec.batch_axis), (spec.name, spec.time_axis or 0)]
        self._unflattened[output] = axes if batch_first else axes[::-1]
        return True

    def leave_out(self, output: str) -> bool:
        self._left_out.add(output)
        return True

    def first_layer_to_mix_rows(self, probe: Probe, row: int) -> str | None:
        alone = probe.take([row], trim=True)
        return layer_diff.first_to_mix(self._record_layers(alone), self._record_layers(probe))

    def first_layer_to_differ(self, probe: Probe) -> str | None:
        module = self._record_layers(probe)
        return layer_diff.first_to_differ(module, self._trace.layer_values(probe))

    def _traces(self, forward: Forward, manifest: Manifest, probe: Probe) -> Iterator[ir.Model]:
        frozen = bool(manifest.padding.pad_to)
        arguments = self._float32, forward, probe, self._observed(probe), frozen
        for trim in (False, True):
            self._trace = Trace(*arguments, manifest.outputs, trim, manifest.limits)
            yield self._trace.graph()
            if not self._trace.rnn_patches.trim_matters:
                return

    def _observed(self, probe: Probe) -> Observation:
        return observe(lambda: self.run(probe.feed, exact=False))

    def _record_layers(self, probe: Probe) -> layer_diff.Record:
        with layer_diff.recorded(self._float64) as record:
            self.run(probe.feed)
        return record

    def _forward(
        self, module: nn.Module, tensors: Mapping[str, Any], value_of: Callable[[InputSlot], Any]
    ) -> dict[str, Tensor]:
        known = None
        if torch.compiler.is_exporting():
            known = KnownValues(module, self._float64, None if self._one_row else self._manifest)
            value_of = functools.partial(known.noting, value_of)
        with self._kept.given(module, tensors, value_of), known or contextlib.nullcontext():
            results = self._arguments.results(self._arguments.call(module, tensors, value_of))
            results |= self._kept.following(module)
        for output, axes in self._unflattened.items():
            results[output] = results[output].unflatten(0, [tensors[n].shape[i] for n, i in axes])
        return {name: result for name, result in results.items() if name not in self._left_out}

    def _run(self, feed: Feed, mode: RunMode) -> Feed:
        if rows := self._alone or self._one_row:
            return rows.run(lambda row: self._call(row, mode), feed)
        return self._call(feed, mode)

    def _call(self, feed: Feed, mode: RunMode) -> Feed:
        mode.exact &= self._widens
        module = self._float64 if mode.exact else self._float32
        floats = torch.float64 if mode.exact else torch.float32
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"), mode:
                out = self._forward(module, feed, lambda s: as_argument(s, feed[s.name], floats))
        except Exception as error:  # The user's code may raise anything.
            cause = str(error) if isinstance(error, InputError) else describe_error(error)
            raise InputRejected(cause) from error
        return {
            name: t.detach().to(floats if t.is_floating_point() else graph_dtype(t.dtype)).numpy()
            for name, t in out.items()
        }

    def _use_example(self, example: Any) -> None:
        self._arguments = plain = Arguments(self._float32, example, self._method)
        if plain.lists_alone and not plain.lists:
            lists = dict.fromkeys(plain.lists_alone)
            self._arguments = Arguments(self._float32, example, self._method, lists)
            if not self._takes_another_row():
                self._arguments = plain
        self.example = self._arguments.example

    def _takes_another_row(self) -> bool:
        example = self._arguments.example
        try:
            usual = self.run(example)
            more = self.run({n: np.concatenate([v[:1], v]) for n, v in example.items()})
        except InputRejected:
            return False
        return [v.shape for v in usual.values()] != [v.shape for v in more.values()]

    def _use_example_function(self, function: Callable[..., Any], steps: Sequence[int]) -> None:
        """Calls the function. If it takes `(batch, time)`, other sizes show the dynamic axes."""
        try:
            inspect.signature(function).bind(_EXAMPLE_ROWS, _EXAMPLE_STEPS[0])
        except (TypeError, ValueError):
            return self._use_example(call_user_code("the example function", function))

        def example(*shape: int) -> Any:
            with torch.random.fork_rng(devices=[]):
                return call_user_code(f"the example function, given {shape},", function, *shape)

        shapes = [(rows, time) for time in steps for rows in (_EXAMPLE_ROWS, 1)]
        for rows, time in (*shapes, shapes[0]):
            self._use_example(example(rows, time))
            with contextlib.suppress(InputRejected):
                self.run(self.example, exact=False)
                break
        resized: list[set[InputAxis]] = []
        first = self.example
        ranks = [(name, values.ndim) for name, values in first.items()]
        for shape in (rows + 2, time), (rows, 2 * time + 3):
            self._other_examples.append(self._arguments.like(self._float32, example(*shape)))
            other = self._other_examples[-1].example
            if [(name, values.ndim) for name, values in other.items()] != ranks:
                raise InputError(
                    "the example holds another number of tensors at another shape; "
                    "wrap the module in one that takes them stacked into one tensor"
                )
            axes = ((name, axis) for name, rank in ranks for axis in range(rank))
            resized.append({(n, i) for n, i in axes if other[n].shape[i] != first[n].shape[i]})
        batch, times = resized
        self.batch_axes = dict(batch) if batch and len(dict(batch)) == len(batch) else None
        if batch and times:  # Otherwise the function ignores an argument.
            self.dynamic_axes = batch | times

    def _check_example(self, fresh: Attributes) -> None:
        """Checks that the module runs, and gives one result. `fresh` precedes its first call."""
        with torch.random.fork_rng(devices=[]):
            try:
                first = self._run(self.example, mode := RunMode(exact=False))
                # An output may be the state itself, which the next call overwrites.
                first, after = copy.deepcopy(first), attributes(self._float32)
                second = copy.deepcopy(self.run(self.example, exact=False))
                if differing(fresh, after) and not _same(first, second):
                    self._kept = KeptState(fresh, after, attributes(self._float32))
                if not self.accepts(self.example):
                    self._widens, self.tolerance = False, _FLOAT32_TOLERANCE
                repeatable = _same(self.run(self.example), self.run(self.example))
            except InputRejected as error:
                if isinstance(error.__cause__, InputError):
                    raise
                raise InputError(f"the module fails on its own example: {error}") from error
        if not repeatable:
            raise InputError(
                "the module gives two results for one input, even in eval mode, so no graph can "
                "match it. If it draws random numbers, as F.dropout does without "
                "training=self.training, stop that; if it samples, export a method that gives the "
                "scores, with --method"
            )
        if self._kept.names and max(mode.steps, default=0) > 1:
            message = "the module keeps %s between calls; in the bundle, each row starts afresh"
            _log.warning(message, self._kept.names)
        elif self._kept.names:
            self._lift_state(first, second)

    def _lift_state(self, first: Feed, second: Feed) -> None:
        """Makes inputs and outputs of the state, which must then give these two calls' results."""
        states = self._kept.lift(self.example)
        zeros = {name: np.zeros_like(values) for name, values in states.items()}
        for state, wanted in (zeros, first), (states, second):
            feed = self.example | state
            if not (states and self.accepts(feed) and _same(wanted, self.run(feed, exact=False))):
                raise InputError(
                    f"the module keeps {self._kept.names} between calls, and that is not a state "
                    "of one shape that starts as zeros; reset the module before export, or make "
                    "it take the state as an argument and return the next one"
                )
        message = "the module keeps %s between calls; the bundle takes and gives that state as %s"
        _log.warning(message, self._kept.names, ", ".join(states))
        self.example, self.known_states = self.example | states, self._kept.pairs
        self.dynamic_axes = None


def _same(wanted: Feed, got: Feed) -> bool:
    return all(np.array_equal(wanted[name], got.get(name, ()), equal_nan=True) for name in wanted)
