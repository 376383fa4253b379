"""Opens the bundles and starts the server, for `rnnx serve`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.engines.base import Options
from rnnx.runtime.errors import InputError
from rnnx.runtime.loading import open_model
from rnnx.runtime.serving.http.app import App
from rnnx.runtime.serving.http.endpoint import Endpoint, Settings
from rnnx.runtime.serving.http.prometheus import Counts
from rnnx.runtime.serving.http.server import listen, serve
from rnnx.runtime.serving.http.workers import run_workers
from rnnx.runtime.serving.naming import model_name

_log = logging.getLogger("rnnx")


def launch(
    paths: Sequence[Path],
    engine: str,
    options: Options,
    settings: Settings,
    address: tuple[str, int],
    client_timeout: float,
    workers: int,
) -> None:
    names = list(map(model_name, paths))
    if duplicate := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"two bundles would both be served as {duplicate}; rename one's folder")
    if options.plan and len(paths) > 1:
        raise InputError("a plan belongs to one bundle; serve that alone, or leave --plan out")
    if workers > 1:
        cause = "this server's workers do not share the streams' states; start it with --workers 1"
        settings = replace(settings, no_sequences=cause)
    bundles = dict(zip(names, map(read_bundle, paths), strict=True))
    counts = {name: Counts.new(workers) for name in names}

    def make_app(worker: int) -> App:
        endpoints = []
        for name in names:
            bundle = bundles.pop(name)  # Dropping it frees the second copy of its weights.
            model = open_model(bundle, engine, options)
            own = Counts(counts[name].records, worker)
            endpoints.append(Endpoint(name, bundle, model, settings, own))
            _log.info("serving %s on %s", name, model.engine)
        return App(endpoints, settings)

    if workers == 1:
        serve(make_app(0), listen(*address)[0], client_timeout)
    else:
        run_workers(
            listen(*address, workers),
            lambda worker, listener: serve(make_app(worker), listener, client_timeout),
        )
