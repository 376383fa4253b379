import os
from pathlib import Path

import click

from rnnx.cli import options
from rnnx.runtime.errors import Unavailable

_COUNT, _SECONDS = click.IntRange(1), click.FloatRange(0, 86400, min_open=True)


@click.command("serve")
@click.argument("bundles", metavar="BUNDLE...", type=options.PATH, nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", help="0.0.0.0 opens it to other machines.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@options.engine("auto")
@click.option("--workers", type=click.IntRange(1, 256), default=1, help="Processes on the port.")
@click.option("--threads", type=int, help="For each engine.  [default: a worker's cores, less one]")
@click.option("--api-key", help="Clients must send it. Safer in the variable RNNX_API_KEY.")
@click.option("--max-tokens", type=_COUNT, help="Steps in a run.  [default: 1024; 32768 on a GPU]")
@click.option("--max-queue", type=_COUNT, default=1024, help="Requests that may wait for a model.")
@click.option("--max-body", type=_COUNT, default=16 << 20, help="Bytes in a request.")
@click.option("--timeout", type=_SECONDS, default=30, help="Seconds to answer a request.")
@click.option(
    "--client-timeout",
    type=_SECONDS,
    default=10,
    help="Seconds for a client to send its request, or to read its reply.",
)
@click.option("--max-streams", type=_COUNT, default=4096, help="Open sequences for a model.")
@click.option("--stream-timeout", type=_SECONDS, default=60, help="Seconds a sequence may idle.")
def command(
    bundles: tuple[Path, ...],
    host: str,
    port: int,
    engine: str,
    device: str | None,
    plan: Path | None,
    workers: int,
    threads: int | None,
    api_key: str | None,
    max_tokens: int | None,
    max_queue: int,
    max_body: int,
    timeout: float,
    client_timeout: float,
    max_streams: int,
    stream_timeout: float,
) -> None:
    """Serve bundles over HTTP: KServe v2, text to labels, metrics, and a page to try them.

    A model's name is its folder's, without .rnnx.
    """
    from rnnx.runtime.engines.base import Options

    try:
        from rnnx.runtime.serving.http.endpoint import Settings
        from rnnx.runtime.serving.http.launch import launch
    except ModuleNotFoundError as error:
        from rnnx.runtime.doctor import distributions

        source = "./packaging/rnnx-runtime" if "rnnx-runtime" in distributions() else "."
        raise Unavailable(
            f'serving needs {error.name}; in a clone, run `pip install "{source}[serve]"`'
        ) from error

    if threads is None:
        threads = max(1, Options.checked().threads // workers - 1)  # HTTP keeps a core busy.
    # Click's `envvar` would treat an empty key as no key, which would leave the server open.
    key = os.environ.get("RNNX_API_KEY") if api_key is None else api_key
    settings = Settings(max_tokens, max_queue, max_body, timeout, key, max_streams, stream_timeout)
    chosen = Options.checked(threads, device, plan)
    launch(bundles, engine, chosen, settings, (host, port), client_timeout, workers)
