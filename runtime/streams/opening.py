"""Prepares a model's engine for streams when the first one is opened."""

import threading
from dataclasses import replace

from rnnx.runtime.bundle.manifest import Manifest, Streaming
from rnnx.runtime.bundle.reader import REFERENCE, Bundle
from rnnx.runtime.engines import ENGINES, open_engine
from rnnx.runtime.engines.base import ArrayEngine, Engine, Options
from rnnx.runtime.engines.fused import FusedEngine
from rnnx.runtime.errors import CLOSED, EngineError, InputError, Unavailable
from rnnx.runtime.streams.carriers import ArrayCarrier, Carrier, FusedCarrier, GraphCarrier
from rnnx.runtime.streams.chunks import Chunks
from rnnx.runtime.streams.reference import check_pushes
from rnnx.runtime.streams.state import StateLayout
from rnnx.runtime.streams.stream import Streams

# The folder, inside a folder of TensorRT plans, that holds the plans for streams.
STREAM_PLANS = "streams"


def streaming_of(manifest: Manifest) -> Streaming:
    """Returns how a model streams, or raises with the reason why it cannot."""
    if manifest.stream is None:
        why = manifest.obstacles.get("stream", "its bundle describes no streams; export it again")
        raise InputError(f"the model cannot stream: {why}")
    return manifest.stream


class LazyStreams:
    """Opens and checks a model's `Streams` on first use, which most models never come to."""

    def __init__(self, bundle: Bundle, engine_name: str, options: Options) -> None:
        manifest = self._manifest = bundle.manifest
        self._engine_name, self._options = engine_name, options
        # The model's own check has covered its graph, so only lifted states need another one.
        self._bundle = bundle if manifest.stream and manifest.stream.lifted else None
        if self._bundle and ENGINES[engine_name].fused:  # It does not keep the graphs in memory.
            references = {REFERENCE: bundle.files[REFERENCE]} if manifest.references else {}
            self._bundle = Bundle(manifest, references)
        self._opening = threading.Lock()
        self._streams: Streams | None = None
        self._second_engine: Engine | None = None
        self._closed = False

    def get(self, engine: Engine | None) -> Streams:
        """`engine` is the model's own, or None if the model is closed."""
        if (streams := self._streams) is not None:
            return streams
        with self._opening:
            if engine is None or self._closed:
                raise EngineError(CLOSED)
            if self._streams is None:
                self._streams, self._bundle = self._open(engine), None
            return self._streams

    def close(self) -> None:
        with self._opening:
            streams, second = self._streams, self._second_engine
            self._streams = self._second_engine = self._bundle = None
            self._closed = True
        if streams:
            streams.close()
        if second:
            second.close()

    def _open(self, engine: Engine) -> Streams:
        manifest, name, bundle = self._manifest, self._engine_name, self._bundle
        streaming = streaming_of(manifest)
        if name == "cuda":
            raise Unavailable("engine cuda cannot run streams; use trt, ort-cuda, cpu or ort")
        chunks, layout = Chunks(manifest, streaming), StateLayout(manifest, streaming)

        def check(carrier: Carrier) -> None:
            if bundle and manifest.references:
                check_pushes(bundle, name, Streams(chunks, layout, carrier))

        if isinstance(engine, FusedEngine):
            check(fused := FusedCarrier(engine, layout))
            return Streams(chunks, layout, fused)
        if bundle:
            engine = open_engine(name, bundle.for_streams(), _for_streams(self._options))
            try:
                for path in engine.paths():
                    check(GraphCarrier(path, streaming, layout))
            except BaseException:
                engine.close()
                raise
            self._second_engine = engine
        if isinstance(engine, ArrayEngine):
            return Streams(chunks, layout, ArrayCarrier(engine, streaming, layout, chunks.manifest))
        return Streams(chunks, layout, GraphCarrier(engine.run, streaming, layout))


def _for_streams(options: Options) -> Options:
    """A model's plans lack the lifted states, so streams take their own, or compile them."""
    shipped = options.plan and options.plan / STREAM_PLANS
    return replace(options, plan=shipped if shipped and shipped.is_dir() else None)
