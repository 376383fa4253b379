"""Pushes to streams that open and close, and checks every answer and the process's memory."""

import copy
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import rnnx
from rnnx.benchmarks.grid.footprint import memory_mib
from rnnx.benchmarks.streams.subjects import Lstm

_STREAMS, _SEQUENCES, _LONGEST, _LONGEST_CHUNK = 1000, 64, 100, 4
_TOLERANCE = 1e-4


class Soak(NamedTuple):
    pushes: int
    opened: int
    wrong: int  # The streams whose joined outputs were not PyTorch's for their whole sequence.
    first_mib: float  # Resident memory after a tenth of the pushes, and after all of them.
    last_mib: float


def soak(bundle: Path, module: Lstm, engine: str, pushes: int) -> Soak:
    """Each push goes to a random group of the open streams, with chunks of random lengths."""
    inputs = torch.randn(_SEQUENCES, _LONGEST, module.lstm.input_size)
    with torch.no_grad():
        expected = copy.deepcopy(module).double()(inputs.double()).numpy()
    sequences, rng = list(inputs.numpy()), random.Random(0)
    got = np.ones((_STREAMS, _LONGEST, 1), np.float32)
    done = opened = wrong = 0
    first_mib = 0.0
    with rnnx.load(bundle, engine, threads=1) as model:
        streams = [model.stream() for _ in range(_STREAMS)]
        name = model.executor.manifest.outputs[0].name
        # Each stream's sequence, how far it has come, and where it will end.
        plays = [[rng.randrange(_SEQUENCES), 0, rng.randint(1, _LONGEST)] for _ in streams]

        def is_wrong(slot: int) -> bool:
            sequence, steps, _ = plays[slot]
            return not np.allclose(got[slot, :steps], expected[sequence, :steps], 0, _TOLERANCE)

        while done < pushes:
            slots = rng.sample(range(_STREAMS), min(rng.choice([1, 1, 7, 300]), pushes - done))
            chunks = [
                sequences[sequence][at : min(at + rng.randint(1, _LONGEST_CHUNK), end)]
                for sequence, at, end in map(plays.__getitem__, slots)
            ]
            if len(slots) == 1:
                results = [streams[slots[0]].push(chunks[0])]
            else:
                results = model.push([streams[slot] for slot in slots], chunks)
            for slot, chunk, result in zip(slots, chunks, results, strict=True):
                play = plays[slot]
                got[slot, play[1] : play[1] + len(chunk)] = result[name]
                play[1] += len(chunk)
                if play[1] == play[2]:
                    wrong += is_wrong(slot)
                    if opened % 2:  # The others are dropped without a `close`.
                        streams[slot].close()
                    streams[slot], opened = model.stream(), opened + 1
                    plays[slot] = [rng.randrange(_SEQUENCES), 0, rng.randint(1, _LONGEST)]
            done += len(slots)
            if not first_mib and done >= pushes / 10:
                first_mib = memory_mib("VmRSS")
        wrong += sum(map(is_wrong, range(_STREAMS)))
        return Soak(done, _STREAMS + opened, wrong, first_mib, memory_mib("VmRSS"))
