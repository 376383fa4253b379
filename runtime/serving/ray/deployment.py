"""A bundle as a Ray Serve deployment."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from rnnx.runtime.bundle.reader import Bundle, read_bundle
from rnnx.runtime.errors import EngineError
from rnnx.runtime.serving.http.app import App
from rnnx.runtime.serving.http.endpoint import Endpoint, Settings
from rnnx.runtime.serving.naming import model_name
from rnnx.runtime.serving.ray.actors import actor_options, open_in_actor
from rnnx.runtime.text.predictor import Prediction, Text


def deployment(
    bundle: str | os.PathLike[str],
    engine: str = "auto",
    *,
    threads: int = 1,
    api_key: str | None = None,
    **options: Any,
) -> serve.Application:
    """Returns an application for `ray.serve.run`. `options` go to `ray.serve.deployment`.

    It serves the HTTP routes of `rnnx serve`, and its handle has the methods `run` and `predict`.
    """
    name, source = model_name(bundle), read_bundle(bundle)
    resources = actor_options(engine, threads) | options.pop("ray_actor_options", {})
    # Ray's default of 5 requests a replica would leave little to batch.
    defaults = {"name": name, "max_ongoing_requests": 128, "health_check_period_s": 2}
    made = serve.deployment(_Replica).options(**defaults | options, ray_actor_options=resources)
    cause = "Ray's replicas do not share the streams' states; use `rnnx serve --workers 1`"
    settings = Settings(api_key=api_key, no_sequences=cause)
    application: serve.Application = made.bind(name, source, engine, threads, settings)
    return application


class _Replica:
    def __init__(self, name: str, bundle: Bundle, engine: str, threads: int, settings: Settings):
        self._endpoint = Endpoint(name, bundle, open_in_actor(bundle, engine, threads), settings)
        self._app = App([self._endpoint], settings)

    async def __call__(self, request: Request) -> Response:
        scope = request.scope
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        status, headers, body = await self._app.respond(path, scope, request.receive)
        return Response(body, status, {key.decode(): value.decode() for key, value in headers})

    async def run(self, rows: Any = None, /, **inputs: Any) -> dict[str, Any]:
        with self._recheck_on_failure():
            return await self._endpoint.batcher.run_async(rows, **inputs)

    async def predict(self, texts: list[Text], **options: Any) -> list[Prediction]:
        with self._recheck_on_failure():
            return await self._endpoint.batcher.predict_async(texts, **options)

    def check_health(self) -> None:
        """Raises if the engine is broken, which makes Ray replace the replica."""
        if (fault := self._endpoint.health.fault) is not None:
            raise EngineError(fault)

    @contextlib.contextmanager
    def _recheck_on_failure(self) -> Iterator[None]:
        try:
            yield
        except EngineError:
            self._endpoint.health.recheck()
            raise
