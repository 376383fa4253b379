"""More requests than the queue has room for: how they are refused, and what memory does."""

import asyncio
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rnnx.benchmarks.serving import processes, traffic
from rnnx.benchmarks.serving.mixed import resident_mib

_QUEUE, _CONNECTIONS, _ROWS = 8, 256, 32


def run_overload(
    bundle: Path, sentences: Sequence[traffic.Sentence], requests: int
) -> dict[str, Any]:
    """Each client sends again as soon as it is refused."""
    rows = sentences[:_ROWS]
    request = traffic.infer(traffic.inputs_of(rows), binary=True)
    seconds: dict[str, list[float]] = {"right": [], "refused": [], "wrong": []}
    turns, memory = iter(range(requests)), []

    async def client(server: processes.Running) -> None:
        reader, writer = await asyncio.open_connection(processes.HOST, server.port)
        for turn in turns:
            if turn == requests // 10:
                memory.append(resident_mib(server))
            start = time.perf_counter()
            writer.write(request)
            response = await traffic.read_response(reader)
            took = time.perf_counter() - start
            kind = "right" if traffic.is_right(response, rows) else "wrong"
            seconds["refused" if response.status == 429 else kind].append(took)
        writer.close()

    async def clients(server: processes.Running) -> None:
        await asyncio.gather(*(client(server) for _ in range(_CONNECTIONS)))

    with processes.rnnx_serve(bundle, "--max-queue", _QUEUE) as server:
        asyncio.run(clients(server))
        return {
            **{kind: len(own) for kind, own in seconds.items()},
            **{f"{k}_p50_ms": 1e3 * statistics.median(own) for k, own in seconds.items() if own},
            "mib_after_a_tenth": memory[0],
            "mib_at_the_end": resident_mib(server),
        }
