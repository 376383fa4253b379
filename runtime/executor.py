"""The internal interface to a loaded bundle, of which `rnnx.Model` is the public face."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np

from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.engines import ENGINES, open_engine
from rnnx.runtime.engines.base import ArrayEngine, Engine, Options, Run
from rnnx.runtime.errors import CLOSED, EngineError
from rnnx.runtime.inputs.direct import DirectInputs
from rnnx.runtime.inputs.names import named_inputs
from rnnx.runtime.inputs.padded import Restore, from_padded, run_padded_to
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs, Ragged
from rnnx.runtime.inputs.rows import batch_from_rows, from_rows
from rnnx.runtime.streams.opening import LazyStreams
from rnnx.runtime.streams.stream import Streams
from rnnx.runtime.text.predictor import Prediction, Predictor, Text

Format = Callable[[Outputs], dict[str, Any]]


class Executor:
    """Splits a call into its steps: check the inputs, run the batch, and format the outputs.

    The batcher and the servers take the steps one by one, so that many requests can share a run.
    """

    def __init__(self, bundle: Bundle, engine_name: str, options: Options) -> None:
        manifest = self.manifest = bundle.manifest
        self.predictor = Predictor(bundle)
        self.engine_name = engine_name
        self.engine: Engine | None = open_engine(engine_name, bundle, options)  # None once closed.
        self.target = self.engine.target
        self._sequence_name = manifest.sequence.name
        self._has_one_input = len(manifest.data_inputs) == 1 and bool(manifest.axes)
        self._pad_to = manifest.padding.pad_to
        self._streams = LazyStreams(bundle, engine_name, options)
        self._trimmed = [spec for spec in manifest.outputs if spec.trimmed]
        self._per_step = [spec for spec in manifest.outputs if spec.role == "step"]
        as_is = isinstance(self.engine, ArrayEngine) and not manifest.built_in
        self._direct = DirectInputs(manifest) if as_is and len(manifest.axes) < 2 else None

    def check_call(
        self, rows: Any, inputs: dict[str, Any], outputs: Any = None
    ) -> tuple[Batch, Format]:
        """Validates the arguments of `Model.run`. `Format` gives the outputs in the same form."""
        if self._has_one_input and type(rows) is list and not inputs and outputs is None:
            return Batch({self._sequence_name: from_rows(self.manifest, rows)}), self.format_rows
        inputs, wanted = named_inputs(self.manifest, rows, inputs, outputs)
        batch = batch_from_rows(self.manifest, inputs)
        flat = Ragged in map(type, inputs.values())
        if wanted is None and not flat:
            return batch, self.format_rows
        batch.wanted = wanted
        return batch, functools.partial(self.format_rows, wanted=wanted, flat=flat)

    def check_rows(self, rows: Any, inputs: dict[str, Any]) -> Batch:
        """Works as `check_call` does, for a caller that wants every output."""
        return self.check_call(rows, inputs)[0]

    def check_padded(self, inputs: Mapping[str, Any]) -> tuple[Batch, Restore]:
        """Validates the arguments of `Model.run_padded`. `Restore` pads the outputs to match."""
        keep_padding = not (self.manifest.built_in or ENGINES[self.engine_name].fused)
        return from_padded(self.manifest, inputs, keep_padding)

    def check_texts(
        self, texts: Iterable[Text], attention: bool = False
    ) -> tuple[Batch, Callable[[Outputs], list[Prediction]]]:
        """Tokenizes texts. Also returns the function that turns their outputs into predictions."""
        encoded = self.predictor.encode(texts, attention)
        batch = self.check_rows(encoded.rows, {})
        return batch, lambda outputs: self.predictor.decode(self.format_rows(outputs), encoded)

    def run(self, batch: Batch, path: Run | None = None) -> Outputs:
        """Runs a batch on the engine, or on the chosen one of `Engine.paths`."""
        engine, time = self.engine, self._pad_to
        if engine is None:
            raise EngineError(CLOSED)
        run = path or engine.run
        return run(batch) if time is None else run_padded_to(self.manifest, time, run, batch)

    def run_rows(self, rows: Any, inputs: dict[str, Any], outputs: Any) -> dict[str, Any]:
        """Takes all three steps for the arguments of `Model.run`."""
        if (direct := self._direct) and (engine := self.engine):
            named, wanted = named_inputs(self.manifest, rows, inputs, outputs)
            if (arrays := direct.stacked(named)) and (sizes := direct.sizes(arrays)):
                run = cast(ArrayEngine, engine).run_arrays
                results = cast("dict[str, Any]", run(arrays, sizes[0], sizes[1], wanted))
                for spec in self._per_step:
                    if spec.name in results:
                        results[spec.name] = [
                            *np.ascontiguousarray(spec.rows_first(results[spec.name]))
                        ]
                return results
        batch, formatted = self.check_call(rows, inputs, outputs)
        return formatted(self.run(batch))

    def run_padded(
        self, inputs: Mapping[str, Any], wanted: tuple[str, ...] | None = None
    ) -> dict[str, Array]:
        """Takes all three steps for padded arrays in host memory."""
        engine = self.engine
        if self._direct and engine and (sizes := self._direct.sizes(inputs)):
            rows, time, longest = sizes
            outputs = cast(ArrayEngine, engine).run_arrays(inputs, rows, time, wanted)
            for spec in self._trimmed:
                if longest < time and spec.name in outputs:
                    kept = spec.rows_first(outputs[spec.name])[:, : spec.steps_for(longest)]
                    outputs[spec.name] = np.ascontiguousarray(spec.graph_order(kept))
            return outputs
        batch, restore = self.check_padded(inputs)
        batch.wanted = wanted
        results = self.run(batch)
        return restore({name: results[name] for name in wanted or results})

    def format_rows(
        self, outputs: Outputs, wanted: tuple[str, ...] | None = None, flat: bool = False
    ) -> dict[str, Any]:
        """Converts an engine's outputs to the form that `Model.run` returns."""
        formatted: dict[str, Any] = {}
        for spec in self.manifest.chosen_outputs(wanted):
            out = outputs[spec.name]
            if isinstance(out, Ragged):
                # Engines share offsets between outputs and calls, and the caller may write to them.
                formatted[spec.name] = (
                    Ragged(out.values, out.offsets.copy()) if flat else out.rows()
                )
            elif spec.batch_axis:
                formatted[spec.name] = np.ascontiguousarray(spec.graph_order(out))
            else:
                formatted[spec.name] = out
        return formatted

    def streams(self) -> Streams:
        """Returns the interface to the model's streams. The first call opens and checks them."""
        return self._streams.get(self.engine)

    def paths(self) -> list[Run]:
        """Returns a version of `run` for each of the engine's code paths."""
        assert self.engine is not None
        return [functools.partial(self.run, path=path) for path in self.engine.paths()]

    def close(self) -> None:
        engine, self.engine = self.engine, None
        self._streams.close()
        if engine is not None:
            engine.close()
