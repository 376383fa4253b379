"""The application: its routes, its check of the API key, and each error's status code."""

import asyncio
import functools
import hmac
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, TypeVar

import orjson

from rnnx.runtime.batching.scheduler import Finish
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.doctor import distributions
from rnnx.runtime.errors import DeadlineError, InputError, OverloadError, Unavailable, first_line
from rnnx.runtime.inputs.ragged import Batch, Outputs
from rnnx.runtime.serving.http import prometheus
from rnnx.runtime.serving.http.body import (
    CLIENT_GONE,
    SMALL_BYTES,
    MemoryBudget,
    Receive,
    Reservation,
    read_body,
    too_large,
)
from rnnx.runtime.serving.http.cancellation import Canceller
from rnnx.runtime.serving.http.endpoint import Endpoint, Settings
from rnnx.runtime.serving.http.page import page
from rnnx.runtime.serving.http.replies import CLOSE, JSON, HttpError, Reply, failure, reply, success
from rnnx.runtime.serving.kserve.codec import VERSION, Chunk, Texts
from rnnx.runtime.serving.kserve.request import optional_field, parse_json, show
from rnnx.runtime.serving.kserve.text import (
    MAX_TEXT_BYTES,
    Group,
    batch_size,
    check_count,
    in_groups,
    rows_from,
)

_log = logging.getLogger("rnnx")

_T = TypeVar("_T")
_Headers = Mapping[bytes, bytes]
_Handler = Callable[[Endpoint, _Headers, Receive, Reservation], Awaitable[Reply]]

_BUDGET_BODIES = 8  # The memory budget, as a number of bodies of the largest size.
_INDEX = "/v2/repository/index"
_SMALL_TEXT = 4 << 10
_MAX_TEXT_REPLY = 64 * MAX_TEXT_BYTES  # This holds even if `max_body` is small.
_PARSED_TEXT = 16  # A byte of JSON takes up to this many when parsed, as a list of short words.
_TOKEN_BYTES = 160  # The Python objects for a token's id, its word and that word's position.
_RETRY = (b"retry-after", b"1")


class App:
    def __init__(self, endpoints: Sequence[Endpoint], settings: Settings) -> None:
        self.stopping = False
        self.memory = MemoryBudget(_BUDGET_BODIES * settings.max_body)
        self.endpoints = endpoints
        self._settings = settings
        self._key = None if settings.api_key is None else settings.api_key.encode()
        self._canceller = Canceller()
        # Parsing, tokenizing and encoding briefly take many times a request's size, so they take
        # turns on one thread. More threads would also each keep their own pool of freed memory.
        self._thread = ThreadPoolExecutor(1, "rnnx-codec")
        metrics = prometheus.Metrics([each.meter for each in endpoints])
        version = next(iter(distributions().values()), "unknown")
        # The model_repository extension is not listed, since it also promises load and unload.
        extensions = ["binary_tensor_data", "model_configuration"]
        if not settings.no_sequences:
            extensions += ["sequence", "sequence(string_id)"]
        about = {"name": "rnnx", "version": version, "extensions": extensions}
        # The health probes and the demo page, which holds no data, need no API key.
        self._public: dict[str, Callable[[], Reply]] = {
            "/": page,
            "/v2/health/live": lambda: success({"live": True}),
            "/v2/health/ready": functools.partial(self._ready, *endpoints),
        }
        self._protected: dict[str, Callable[[], Reply]] = {
            "/metrics": lambda: reply(200, prometheus.CONTENT_TYPE, metrics.text()),
            "/v2": lambda: success(about),
            "/v2/models": lambda: success({"models": [each.summary for each in endpoints]}),
        }
        self._posts: dict[str, tuple[Endpoint, str, _Handler]] = {}
        for each in endpoints:
            for base in (f"/v2/models/{each.name}", f"/v2/models/{each.name}/versions/{VERSION}"):
                self._protected[base] = functools.partial(success, each.codec.metadata())
                self._protected[f"{base}/config"] = functools.partial(success, each.codec.config())
                self._protected[f"{base}/ready"] = functools.partial(self._ready, each)
                self._posts[f"{base}/infer"] = each, "infer", self._infer
                self._posts[f"{base}/predict"] = each, "predict", self._predict

    async def respond(self, path: str, scope: Mapping[str, Any], receive: Receive) -> Reply:
        """Returns the reply to an ASGI request for `path`."""
        headers, path = dict(scope["headers"]), path.rstrip("/") or "/"
        if (post := self._posts.get(path)) is None or scope["method"] != "POST":
            answer = await self._describe(scope["method"], path, headers, receive)
        else:
            endpoint, route, handle = post
            start, reservation = monotonic(), Reservation(self.memory)
            try:
                if self._key is not None:
                    self._check_key(headers)
                if (fault := endpoint.health.fault) is not None:
                    raise _not_ready(endpoint, fault)
                endpoint.scheduler.check_room()
                answer = await handle(endpoint, headers, receive, reservation)
            except Exception as error:
                answer = _error_reply(endpoint, error)
            finally:
                self.memory.held -= reservation.size
            endpoint.meter.record_reply(route, answer[0], monotonic() - start)
        if b"expect" in headers and answer[0] != 200:  # The client may never send its body.
            answer[1].append(CLOSE)
        return answer

    async def _describe(self, method: str, path: str, headers: _Headers, receive: Receive) -> Reply:
        """Answers a request that runs no model."""
        try:
            if (handle := self._public.get(path)) is None:
                self._check_key(headers)
                handle = self._protected.get(path)
            if path == _INDEX and method == "POST":
                return self._index(
                    await read_body(receive, headers, SMALL_BYTES, Reservation(self.memory))
                )
            if path in self._posts or path == _INDEX:
                return failure(405, f"use POST on {path}", (b"allow", b"POST"))
            if handle is None:
                names = ", ".join(each.name for each in self.endpoints)
                return failure(404, f"there is no {path[:200]}; the models are {names}")
            if method not in ("GET", "HEAD"):
                return failure(405, f"use GET on {path}", (b"allow", b"GET, HEAD"))
            return handle()
        except HttpError as error:
            return error.reply
        except InputError as error:
            return failure(400, str(error))

    def _index(self, body: bytes) -> Reply:
        only_ready = optional_field(parse_json(body or b"{}"), "ready", bool, False)
        models = []
        for each in self.endpoints:
            fault = self._fault(each)
            if not (fault and only_ready):
                state = {"state": "UNAVAILABLE" if fault else "READY", "reason": fault or ""}
                models.append({"name": each.name, "version": VERSION, **state})
        return success(models)

    def _fault(self, endpoint: Endpoint) -> str | None:
        return "the server is stopping" if self.stopping else endpoint.health.fault

    def _check_key(self, headers: _Headers) -> None:
        if self._key is None:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        key = headers.get(b"x-api-key", token.strip() if scheme.lower() == b"bearer" else b"")
        if not hmac.compare_digest(key, self._key):
            cause = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise HttpError(401, cause, (b"www-authenticate", b"Bearer"))

    def _ready(self, *endpoints: Endpoint) -> Reply:
        for endpoint in endpoints:
            if fault := self._fault(endpoint):
                raise _not_ready(endpoint, fault)
        name = {"name": endpoints[0].name} if len(endpoints) == 1 else {}
        return success({**name, "ready": True})

    async def _infer(
        self, endpoint: Endpoint, headers: _Headers, receive: Receive, reservation: Reservation
    ) -> Reply:
        body = await read_body(receive, headers, self._settings.max_body, reservation)
        decode, json_length = endpoint.codec.decode, headers.get(b"inference-header-content-length")
        size = len(body)
        if size <= SMALL_BYTES:  # Even awaiting `_compute` would slow the shortest requests.
            decoded = decode(body, json_length)
        else:
            decoded = await self._compute(False, decode, body, json_length)
        del body
        if isinstance(decoded, Chunk):
            return await self._push(endpoint, decoded, receive, reservation)
        if isinstance(decoded, Texts):
            if size > MAX_TEXT_BYTES:
                raise too_large(MAX_TEXT_BYTES)
            reservation.grow_to(_PARSED_TEXT * size)
            decoded = await self._compute(size <= _SMALL_TEXT, endpoint.codec.tokenize, decoded)
        layout, batch, encode = decoded
        if not (small := max(size, layout.output_bytes) <= SMALL_BYTES):
            reservation.grow_to(size + layout.held_bytes)
        outputs = await self._run(endpoint, batch, receive, layout.timeout)
        return encode(outputs) if small else await self._compute(False, encode, outputs)

    async def _push(
        self, endpoint: Endpoint, chunk: Chunk, receive: Receive, reservation: Reservation
    ) -> Reply:
        """Answers a request of a sequence."""
        if cause := self._settings.no_sequences:
            raise InputError(f"sequence_id cannot be used: {cause}")
        try:  # Opening them may compile an engine.
            streams = endpoint.streams or await self._compute(False, endpoint.executor.streams)
        except Unavailable as error:
            raise InputError(str(error)) from error
        endpoint.streams, size = streams, len(chunk.body)
        decode = endpoint.codec.decode_chunk
        layout, batch, encode = await self._compute(size <= SMALL_BYTES, decode, chunk, streams)
        if not (small := max(size, layout.output_bytes) <= SMALL_BYTES):
            reservation.grow_to(size + layout.held_bytes)
        with endpoint.sequences.stream_for(chunk.place, streams) as stream:
            batch.streams = [stream]
            outputs = await self._run(endpoint, batch, receive, layout.timeout)
        return await self._compute(small, encode, outputs)

    async def _predict(
        self, endpoint: Endpoint, headers: _Headers, receive: Receive, reservation: Reservation
    ) -> Reply:
        """Takes the texts a group at a time, as each word grows into many Python objects."""
        limit = min(self._settings.max_body, MAX_TEXT_BYTES)
        body = await read_body(receive, headers, limit, reservation)
        start, parsed_bytes, executor = monotonic(), _PARSED_TEXT * len(body), endpoint.executor
        reservation.grow_to(parsed_bytes)
        small = len(body) <= _SMALL_TEXT
        groups, attention = await self._compute(small, _parse_texts, executor.manifest, body)
        small = small and len(groups) == 1
        # No one group takes long enough for the canceller to notice that the client has gone.
        gone = asyncio.ensure_future(receive()) if len(groups) > 1 else None
        answer = bytearray(b'{"model_name":%b,"predictions":[' % orjson.dumps(endpoint.name))
        try:
            for first, texts in groups:
                if gone and gone.done():
                    raise HttpError(CLIENT_GONE, "the client has gone")
                with rows_from(first):
                    batch, finish = await self._compute(
                        small, executor.check_texts, texts, attention
                    )
                tokens, output_bytes = batch_size(executor.manifest, batch)
                self._check_text_reply(len(answer) + output_bytes)
                group_bytes = _TOKEN_BYTES * tokens + 2 * output_bytes
                reservation.grow_to(parsed_bytes + len(answer) + group_bytes)
                outputs = await self._run(endpoint, batch, receive, spent=monotonic() - start)
                if first:
                    answer += b","
                answer += await self._compute(small, _json_items, finish, outputs)
        finally:
            if gone:
                gone.cancel()
        answer += b"]}"
        return reply(200, JSON, bytes(answer))

    def _check_text_reply(self, size: int) -> None:
        if size > (limit := max(self._settings.max_reply, _MAX_TEXT_REPLY)):
            raise HttpError(413, f"the reply would take over {limit} bytes; send less at once")

    async def _compute(self, small: bool, function: Callable[..., _T], *arguments: Any) -> _T:
        """Does small work at once, and large work in a thread, so that it blocks no request."""
        if small:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def _run(
        self,
        endpoint: Endpoint,
        batch: Batch,
        receive: Receive,
        timeout: float | None = None,
        spent: float = 0,
    ) -> Outputs:
        """Runs a batch. `timeout` is the client's, and `spent` is the time already used up."""
        limit = self._settings.timeout
        if timeout is not None:
            limit = timeout = min(timeout, limit)
        job = endpoint.scheduler.enqueue(batch, None, limit - spent)
        self._canceller.add(job, receive)
        try:
            outputs: Outputs = await endpoint.scheduler.outcome(job, timeout)
        except DeadlineError:
            if limit == self._settings.timeout:  # A client's shorter timeout is no sign of a fault.
                endpoint.health.recheck()
            raise
        finally:
            self._canceller.remove(job)
        return outputs


def _parse_texts(manifest: Manifest, body: bytes) -> tuple[list[Group], bool]:
    """Returns the texts of a `predict` request in groups, and whether it asks for attention."""
    request = parse_json(body)
    attention = request.pop("attention", False)
    if type(attention) is not bool:
        raise InputError(f'"attention" must be true or false, not {show(attention)}')
    texts = [request["text"]] if "text" in request else request.get("texts")
    if len(request) != 1 or type(texts) is not list:
        raise InputError(
            'send {"text": "..."} or {"texts": ["...", ...]}, with or without "attention"'
        )
    check_count(len(texts))
    return in_groups(manifest, texts), attention


def _json_items(finish: Finish[Any], outputs: Outputs) -> bytes:
    return orjson.dumps(finish(outputs))[1:-1]


def _error_reply(endpoint: Endpoint, error: Exception) -> Reply:
    if isinstance(error, HttpError):
        return error.reply
    if isinstance(error, InputError):
        return failure(400, str(error))
    if isinstance(error, OverloadError):
        return failure(429, str(error), _RETRY)
    if isinstance(error, DeadlineError):
        return failure(504, str(error))
    _log.error("%s failed a request: %s", endpoint.name, first_line(error))
    endpoint.health.recheck()
    return failure(500, first_line(error))


def _not_ready(endpoint: Endpoint, fault: str) -> HttpError:
    return HttpError(503, f"{endpoint.name} is not ready: {fault}", _RETRY)
