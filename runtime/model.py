"""The model that `rnnx.load` returns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.engines.base import Options
from rnnx.runtime.engines.gpu.device_inputs import DeviceEngine, run_device_inputs
from rnnx.runtime.errors import CLOSED, EngineError
from rnnx.runtime.executor import Executor
from rnnx.runtime.inputs.names import named_inputs
from rnnx.runtime.inputs.values import is_on_gpu
from rnnx.runtime.streams.stream import Stream
from rnnx.runtime.text.predictor import Prediction, Text


class Model:
    """A bundle that `rnnx.load` has opened on an engine. Threads may share it.

    A pickled model holds its bundle's path and its options, and loads again at its first use.
    """

    def __init__(self, bundle: Bundle, engine: str, options: Options) -> None:
        self.engine = engine
        self.passed_over: dict[str, str] = {}  # Why `auto` skipped each better engine.
        self.labels = bundle.manifest.labels
        self._executor: Executor | None = Executor(bundle, engine, options)
        self._reload: Callable[[], Model] | None = None  # `load` sets it, and `close` clears it.

    @property
    def executor(self) -> Executor:
        """The internal interface to the model, which is for rnnx's own use and may change."""
        # An error during unpickling would kill a pool's worker, and leave `Pool.map` waiting.
        if self._executor is None:
            if self._reload is None:
                raise EngineError(CLOSED)
            self._executor = self._reload().executor
        return self._executor

    def run(self, rows: Any = None, /, *, outputs: Any = None, **inputs: Any) -> dict[str, Any]:
        """Runs unpadded sequences, each `[length]` ids or `[length, dim]` features.

        The rows are a list, a `Ragged`, a jagged nested tensor or an Arrow list array. A model with
        several inputs takes them by name, as keywords or in a dict. A per-step output is a `Ragged`
        if an input was one, and otherwise a list with one array for each row. A per-row input or
        output, or a state, is one array in the graph's shape. `outputs` names the ones to compute.
        """
        return self.executor.run_rows(rows, inputs, outputs)

    def run_padded(
        self, arrays: Mapping[str, Any] | None = None, /, *, outputs: Any = None, **inputs: Any
    ) -> dict[str, Any]:
        """Runs padded arrays. `lengths` or `mask` marks the real steps, which default to all.

        A built-in model ignores the padding, and its per-step outputs are zero there. A user's
        model returns what its module would. A GPU engine accepts arrays on its GPU through DLPack,
        and then leaves the outputs there.
        """
        executor = self.executor
        inputs, wanted = named_inputs(executor.manifest, arrays, inputs, outputs)
        engine = executor.engine
        if isinstance(engine, DeviceEngine) and any(map(is_on_gpu, inputs.values())):
            results = run_device_inputs(engine, inputs, lambda x: executor.run_padded(x, wanted))
            return {name: results[name] for name in wanted or results}
        return executor.run_padded(inputs, wanted)

    def stream(self, *, state: Mapping[str, Any] | None = None) -> Stream:
        """Opens a sequence that arrives in chunks, at its start or from a saved `Stream.state`."""
        return self.executor.streams().open(state)

    def push(
        self,
        streams: Iterable[Stream],
        chunks: Any = None,
        /,
        *,
        outputs: Any = None,
        **inputs: Any,
    ) -> list[dict[str, Any]]:
        """Pushes a chunk to each stream, in one batch, and returns what each `Stream.push` would.

        The chunks may differ in length. They are a list, or any other form of the rows of `run`.
        After an error, every stream is as it was.
        """
        return self.executor.streams().push(streams, chunks, inputs, outputs)

    def predict(self, texts: Iterable[Text], *, attention: bool = False) -> list[Prediction]:
        """Labels texts. A classifier returns `label`, `probability` and `probabilities` for each.

        A tagger returns `words`, `labels` and those labels' `probabilities`; its text may be a list
        of words. `attention` adds `words`, and the weight of each word as `attention`.
        """
        batch, decode = self.executor.check_texts(texts, attention)
        return decode(self.executor.run(batch))

    def close(self) -> None:
        """Frees the engine, as soon as the calls in progress have ended."""
        self._reload = None
        if self._executor is not None:
            self._executor.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_executor": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if (executor := self._executor) is None:
            return f"<rnnx.Model on {self.engine} (not loaded)>"
        return f"<rnnx.Model {executor.manifest.model} on {self.engine} ({executor.target})>"
