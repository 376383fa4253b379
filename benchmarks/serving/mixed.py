"""Good requests of every kind on many connections, with one in ten bad, and every reply checked."""

import asyncio
import functools
import json
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnx.benchmarks.serving import traffic
from rnnx.benchmarks.serving.processes import HOST, Running
from rnnx.benchmarks.serving.traffic import Response, Sentence, infer, inputs_of, post

_GOOD, _BAD = 4000, 400  # Distinct requests.


class _Case(NamedTuple):
    request: bytes
    check: Callable[[Response], bool]


def run_mixed(
    server: Running, sentences: Sequence[Sentence], requests: int = 100_000, connections: int = 64
) -> dict[str, Any]:
    rng = random.Random(0)
    good = [_good(sentences, rng) for _ in range(min(_GOOD, requests))]
    bad = [_bad(rng.choice(sentences), rng) for _ in range(_BAD)]
    kinds = ["bad" if index % 10 == 9 else "good" for index in range(requests)]
    rng.shuffle(kinds)
    plan = ((kind, rng.choice(good if kind == "good" else bad)) for kind in kinds)
    counts = {kind: {"sent": 0, "right": 0} for kind in ("good", "bad")}
    memory: list[float] = []

    async def client(turns: Iterator[tuple[int, tuple[str, _Case]]]) -> None:
        reader, writer = await asyncio.open_connection(HOST, server.port)
        for index, (kind, case) in turns:
            if index == requests // 10:
                memory.append(resident_mib(server))
            writer.write(case.request)
            counts[kind]["sent"] += 1
            right = case.check(await traffic.read_response(reader))
            counts[kind]["right"] += right
        writer.close()

    async def clients() -> None:
        turns = enumerate(plan)
        await asyncio.gather(*(client(turns) for _ in range(connections)))

    start = time.perf_counter()
    asyncio.run(clients())
    return {
        **counts,
        "connections": connections,
        "seconds": time.perf_counter() - start,
        "mib_after_a_tenth": memory[0],
        "mib_at_the_end": resident_mib(server),
    }


def resident_mib(server: Running, field: str = "VmRSS") -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def _good(sentences: Sequence[Sentence], rng: random.Random) -> _Case:
    own = rng.choices(sentences, k=rng.choices([1, 3, 60], [90, 9.8, 0.2])[0])
    if rng.random() < 0.8:
        request = infer(inputs_of(own), binary=rng.random() < 0.5)
        return _Case(request, functools.partial(traffic.is_right, sentences=own))

    def check(response: Response) -> bool:
        return response.status == 200 and all(
            found["label"] == each.label
            and abs(found["probability"] - 1 / np.exp(each.scores - each.scores.max()).sum())
            <= traffic.TOLERANCE
            for found, each in zip(response.fields["predictions"], own, strict=True)
        )

    return _Case(post("predict", json.dumps({"texts": [s.text for s in own]}).encode()), check)


def _bad(sentence: Sentence, rng: random.Random) -> _Case:
    """Right is a 400 that names the cause."""
    inputs, binary = inputs_of([sentence]), rng.random() < 0.5
    ids, lengths = inputs.values()
    cause, request = rng.choice(
        [
            ("vocabulary", infer(inputs | {"ids": ids + 10**6}, binary)),
            ("vocabulary", infer(inputs | {"ids": -1 - ids}, binary)),
            ("length", infer(inputs | {"lengths": lengths + 1}, binary)),
            ("empty", infer(inputs | {"lengths": lengths * 0}, binary)),
            ("missing", infer({"ids": ids}, binary)),
            ("no input", infer(inputs, binary, name="words")),
            ("datatype", infer(inputs, binary, datatype="BYTES")),
            ("shape", infer(inputs, binary, shape=[ids.size])),
            ("takes", infer(inputs, binary, shape=[1, 10**12])),
            ("binary_data_size", infer(inputs, True, parameters={"binary_data_size": 3})),
            ("INT32", infer(inputs, False, data=[0.5] * ids.size)),
            ("JSON", post("infer", b'{"inputs": [')),
            ("JSON", post("infer", b"\xff" + rng.randbytes(200))),
            ("empty", post("predict", b'{"text": ""}')),
            ("text", post("predict", b'{"texts": [7]}')),
        ]
    )
    return _Case(request, lambda got: got.status == 400 and cause in got.fields["error"])
