"""Decodes KServe v2 requests and encodes their replies, with Triton's binary tensor extension."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import orjson

from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.errors import InputError
from rnnx.runtime.executor import Executor
from rnnx.runtime.inputs.names import named_inputs
from rnnx.runtime.inputs.padded import Restore, from_padded
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs
from rnnx.runtime.inputs.rows import EMPTY
from rnnx.runtime.serving.http.replies import JSON, HttpError, Reply
from rnnx.runtime.serving.kserve import request
from rnnx.runtime.serving.kserve.request import DATATYPES, Layout
from rnnx.runtime.serving.kserve.sequence import Place, take_place
from rnnx.runtime.serving.kserve.single_row import IdRowReader, id_row_reader
from rnnx.runtime.serving.kserve.text import in_groups, pad_outputs, read_texts, rows_from
from rnnx.runtime.serving.kserve.unpad import Unpadder
from rnnx.runtime.streams.stream import Streams

VERSION = "1"  # A bundle never changes, so every model has just this version.

_JSON, _BINARY = (b"content-type", JSON), (b"content-type", b"application/octet-stream")
_BOOL = np.dtype(bool)
_E2_FIRST = (
    "e2 stands before e1, so the scores would have the wrong direction; "
    "mark the first entity as e1, or use the predict route"
)
_MAX_INPUTS = 1024
_MAX_JSON_PARTS = 1 << 18  # The parser makes an object of each, and holds the GIL meanwhile.
_MAX_CACHED, _MAX_KEY_BYTES = 1024, 1024


@dataclass(frozen=True, slots=True)
class Template:
    """The cached work of all requests that differ only in their ids and their tensors' values."""

    layout: Layout
    id_row: IdRowReader | None
    reply_json: dict[object, bytes]  # The JSON of the last binary reply, by its tensors' shapes.


# A request's layout, its batch, and the function that builds its reply.
Decoded = tuple[Layout, Batch, Callable[[Outputs], Reply]]


class Texts(NamedTuple):
    """A request of texts, which `Codec.tokenize` finishes decoding."""

    texts: list[str]
    template: Template
    fields: dict[str, Any]  # The fields that the reply repeats.


class Chunk(NamedTuple):
    """A request of a sequence, which `Codec.decode_chunk` finishes decoding."""

    place: Place
    request: "_Parsed"
    body: bytes
    end: int  # The length of the JSON that opens the body.


class _Parsed(NamedTuple):
    json: dict[str, Any]  # The request without its id, its data and its place in a sequence.
    fields: dict[str, Any]  # The fields that the reply repeats.
    lists: list[Any]  # The data of each input that is not binary.


class Codec:
    def __init__(self, name: str, executor: Executor, max_reply: int) -> None:
        self._name, self._manifest, self._max_reply = name, executor.manifest, max_reply
        self._executor, self._unpad = executor, Unpadder(executor)
        self._by_fields: dict[bytes, Template] = {}  # The key is the JSON without id and data.
        self._by_raw_json: dict[bytes, Template] = {}  # The key is the raw JSON, if it has neither.

    def metadata(self) -> dict[str, Any]:
        def describe(spec: TensorSpec) -> dict[str, Any]:
            shape = [size if isinstance(size, int) else -1 for size in spec.shape]
            return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}

        return {
            "name": self._name,
            "versions": [VERSION],
            "platform": "rnnx",
            "inputs": list(map(describe, self._manifest.inputs)),
            "outputs": list(map(describe, self._manifest.outputs)),
        }

    def config(self) -> dict[str, Any]:
        """Returns the JSON form of Triton's ModelConfig for this model.

        A `max_batch_size` of 0 says that `dims` are whole shapes. With any other value, clients
        would put the batch first in every tensor, and be left with no shape for the lengths.
        """
        config = {"name": self._name, "platform": "rnnx", "backend": "rnnx", "max_batch_size": 0}
        metadata = self.metadata()
        return config | {
            kind: [
                {"name": t["name"], "data_type": f"TYPE_{t['datatype']}", "dims": t["shape"]}
                for t in metadata[f"{kind}s"]
            ]
            for kind in ("input", "output")
        }

    def decode(self, body: bytes, json_length: bytes | None) -> Decoded | Texts | Chunk:
        """Decodes a body. `json_length` is its Inference-Header-Content-Length header."""
        end = len(body) if json_length is None else _json_length(json_length, len(body))
        text = body[:end]
        fields: dict[str, Any] = {}
        lists: list[Any] = []
        if json_length is None or (template := self._by_raw_json.get(text)) is None:
            json, fields, lists = parsed = self._parse(text)
            if place := take_place(json):
                return Chunk(place, parsed, body, end)
            template = self._template(json, None)
            if not fields and not lists:
                _cache(self._by_raw_json, text, template)
        layout = template.layout
        if layout.binary_bytes != len(body) - end:
            raise _wrong_binary_size(layout, len(body) - end)
        if layout.is_text:
            return Texts(read_texts(layout.inputs[0], lists, body[end:]), template, fields)
        batch = None
        restore: Restore = self._unpad.restore_single_row
        if (reader := template.id_row) is not None:
            batch = reader.from_lists(lists) if lists else reader.from_bytes(body, end)
        if batch is None:
            batch, restore = self._unpad(self._arrays(layout, lists, body, end))
        return layout, batch, lambda outputs: self._encode(template, fields, restore(outputs))

    def decode_chunk(self, chunk: Chunk, streams: Streams) -> Decoded:
        _, (json, fields, lists), body, end = chunk
        template = self._template(json, streams.manifest)
        layout = template.layout
        if layout.binary_bytes != len(body) - end:
            raise _wrong_binary_size(layout, len(body) - end)
        batch, restore = from_padded(streams.manifest, self._arrays(layout, lists, body, end))
        if batch.tensors and not batch.rows:  # A mask hides every step.
            raise InputError(EMPTY)
        streams.chunks.check_frames(batch)
        return layout, batch, lambda outputs: self._encode(template, fields, restore(outputs))

    def tokenize(self, decoded: Texts) -> Decoded:
        texts, template, fields = decoded
        manifest, predictor = self._manifest, self._executor.predictor
        # A model that `predict` takes gets the same tokens here, and the same checks of its texts.
        predicts = predictor.has_classes and manifest.outputs[0].steps is None
        rows: list[list[int]] = []
        warnings: list[str] = []
        for first, group in in_groups(manifest, texts):
            with rows_from(first):
                encoded = (predictor.encode if predicts else predictor.tokenize)(group)
                if encoded.swapped:
                    raise InputError(_E2_FIRST, encoded.swapped[0])
            rows += encoded.rows
            warnings += (f"row {first + row}: {warning}" for row, warning in encoded.warnings)
        extra = {"parameters": {"warning": "\n".join(warnings)}} if warnings else {}
        batch = self._executor.check_rows(rows, {})
        size = request.output_bytes(manifest, len(rows), max(map(len, rows)))
        self._check_reply_size(size)

        def encode(outputs: Outputs) -> Reply:
            return self._encode(template, fields | extra, pad_outputs(manifest, outputs))

        return replace(template.layout, output_bytes=size), batch, encode

    def _arrays(self, layout: Layout, lists: list[Any], body: bytes, end: int) -> dict[str, Array]:
        arrays, data = {}, iter(lists)
        for tensor in layout.inputs:
            spec, _, dtype, shape, start = tensor
            if start is None:
                values = request.array_from_json(tensor, next(data))
            elif dtype is _BOOL:
                values = np.ndarray(shape, np.uint8, body, end + start) != 0
            else:
                values = np.ndarray(shape, dtype, body, end + start)
            arrays[spec.name] = request.in_models_dtype(spec, values)
        self._check_reply_size(layout.output_bytes)
        return named_inputs(self._manifest, None, arrays, None)[0]

    def _check_reply_size(self, size: int) -> None:
        if size > self._max_reply:
            raise HttpError(
                413,
                f"the outputs would take {size} bytes, over the limit of "
                f"{self._max_reply}; send fewer rows or less padding",
            )

    def _encode(
        self, template: Template, fields: dict[str, Any], outputs: dict[str, Array]
    ) -> Reply:
        layout, cache = template.layout, template.reply_json
        tensors, shapes = [], []
        for spec, binary in layout.outputs:
            if binary:
                tensors.append(outputs[spec.name].tobytes())
                shapes.append(outputs[spec.name].shape)
        if fields or len(tensors) < len(layout.outputs):
            text = self._reply_json(layout, fields, outputs)
        elif not (text := cache.get(key := tuple(shapes), b"")):
            cache.clear()
            text = cache[key] = self._reply_json(layout, fields, outputs)
        if not tensors:
            return 200, [_JSON, (b"content-length", b"%d" % len(text))], text
        body = b"".join([text, *tensors])
        json_length = b"inference-header-content-length", b"%d" % len(text)
        return 200, [_BINARY, (b"content-length", b"%d" % len(body)), json_length], body

    def _reply_json(
        self, layout: Layout, fields: dict[str, Any], outputs: dict[str, Array]
    ) -> bytes:
        entries: list[dict[str, Any]] = []
        for spec, binary in layout.outputs:
            values, datatype = outputs[spec.name], DATATYPES[spec.dtype]
            entries.append({"name": spec.name, "datatype": datatype, "shape": values.shape})
            if binary:
                entries[-1]["parameters"] = {"binary_data_size": values.nbytes}
            else:
                entries[-1]["data"] = values.ravel()
        reply = {"model_name": self._name, "model_version": VERSION, "outputs": entries, **fields}
        return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)

    def _parse(self, text: bytes) -> _Parsed:
        limit = _MAX_JSON_PARTS
        if len(text) > limit and sum(map(text.count, (b"[", b"{", b'"'))) > limit:
            raise HttpError(
                413,
                f"the JSON has over {limit} brackets and quotes; "
                "send each input's data as one flat list, or in binary",
            )
        fields, manifest = request.parse_json(text), self._manifest
        request_id = request.optional_field(fields, "id", str)
        fields["id"], lists = None, []
        if type(entries := fields.get("inputs")) is not list or len(entries) > _MAX_INPUTS:
            names = request.list_names(manifest.inputs)
            raise InputError(f'"inputs" must be a list of the tensors {names}')
        for entry in entries:
            if type(entry) is dict and (data := entry.get("data")) is not None:
                lists.append(data)
                entry["data"] = True
        return _Parsed(fields, {} if request_id is None else {"id": request_id}, lists)

    def _template(self, json: dict[str, Any], of_chunks: Manifest | None) -> Template:
        """Validates a request, or finds one like it. A chunk has the streams' own manifest."""
        try:
            key = orjson.dumps([json] if of_chunks else json)
        except orjson.JSONEncodeError:
            raise InputError("the JSON is nested too deeply") from None
        if (template := self._by_fields.get(key)) is None:
            layout = request.check_layout(of_chunks or self._manifest, json, bool(of_chunks))
            plain = not of_chunks and layout.output_bytes <= self._max_reply
            template = Template(
                layout, id_row_reader(self._manifest, layout) if plain else None, {}
            )
            _cache(self._by_fields, key, template)
        return template


def _wrong_binary_size(layout: Layout, size: int) -> InputError:
    return InputError(
        f"the inputs' binary_data_size add up to {layout.binary_bytes} bytes, but "
        f"{size} follow the JSON; check them and Inference-Header-Content-Length"
    )


def _cache(cache: dict[bytes, Template], key: bytes, template: Template) -> None:
    if len(key) <= _MAX_KEY_BYTES:
        if len(cache) >= _MAX_CACHED:
            cache.clear()
        cache[bytes(memoryview(key))] = template  # Copied, since orjson over-allocates its bytes.


def _json_length(header: bytes, body_size: int) -> int:
    if not (header.isdigit() and len(header) < 20 and 0 < (length := int(header)) <= body_size):
        raise InputError(
            f"Inference-Header-Content-Length is {request.show(header.decode('latin-1'))}; it must "
            f"be the length of the JSON that opens the body, which has {body_size} bytes"
        )
    return length
