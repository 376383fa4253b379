"""Streams a WAV file through silero-vad, for one stream and then for many in one batch.

    pip install --no-deps silero-vad
    python examples/voice_activity.py talk.wav

It prints the speech segments, and how many live streams one core can carry.
"""

import argparse
import importlib.metadata
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from wav_file import read_wav

import rnnx
from rnnx.export import export_model

RATE, FRAME, CONTEXT = 16000, 512, 64
FRAME_SECONDS = FRAME / RATE
BATCHED_FRAMES = 320  # Each of the many streams plays about ten seconds of the file.


def export_silero(bundle):
    """Exports the package's own ONNX file. The bundle fixes its scalar input, the sample rate."""
    package = importlib.metadata.distribution("silero-vad")
    example = {
        "input": np.random.default_rng(0).uniform(-0.5, 0.5, (3, CONTEXT + FRAME)).astype("f4"),
        "state": np.zeros((2, 3, 128), np.float32),
        "sr": np.array(RATE),
    }
    file = package.locate_file("silero_vad/data/silero_vad.onnx")
    return export_model(file, bundle, example=example, state={"state": "stateN"})


def frames_of(samples):
    """Cuts audio into frames, each with the last 64 samples of the frame before in front of it."""
    padded = np.pad(samples, (CONTEXT, -len(samples) % FRAME))
    return np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + FRAME)[::FRAME]


def one_stream(model, frames):
    """Returns the probability of speech in each frame."""
    with model.stream() as stream:
        return np.array([stream.push(frame)["output"].item() for frame in frames])


def many_streams(model, frames, count):
    """Returns `[stream, frame]` probabilities. Each stream starts at its own place in the file."""
    streams = [model.stream() for _ in range(count)]
    starts = np.arange(count) * len(frames) // count
    found = []
    for step in range(min(len(frames), BATCHED_FRAMES)):
        results = model.push(streams, frames[(starts + step) % len(frames)])
        found.append([result["output"].item() for result in results])
    return np.transpose(found)


def segments(probabilities):
    """Returns the start and end of each stretch of speech, in seconds.

    Speech starts at a probability of 0.5 and ends below 0.35. A pause of under 0.1 s is bridged,
    and speech of under 0.25 s is dropped.
    """
    found, speaking = [], False
    for index, probability in enumerate(probabilities):
        speaking = probability >= (0.35 if speaking else 0.5)
        if speaking:
            start = index * FRAME_SECONDS
            if not found or start - found[-1][1] >= 0.1:
                found.append([start, start])
            found[-1][1] = start + FRAME_SECONDS
    return [(start, end) for start, end in found if end - start >= 0.25]


def report(label, compute):
    """Runs `compute`, and prints how many streams it would keep up with."""
    start = time.perf_counter()
    probabilities = compute()
    seconds = (time.perf_counter() - start) / probabilities.size
    carried = FRAME_SECONDS / seconds
    print(f"{label}: {1e6 * seconds:.0f} us a frame, or {carried:,.0f} streams a core in real time")
    return probabilities


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wav", type=Path, help="a WAV file, of any rate and number of channels")
    parser.add_argument("--streams", type=int, default=256, help="how many to batch (default: 256)")
    parser.add_argument("--bundle", type=Path, help="keep the exported model here, and reuse it")
    arguments = parser.parse_args()
    if arguments.streams < 1:
        parser.error("--streams must be at least 1")
    frames = frames_of(read_wav(arguments.wav, RATE))
    with tempfile.TemporaryDirectory() as folder:
        bundle = arguments.bundle or Path(folder, "silero-vad.rnnx")
        model = rnnx.load(bundle if bundle.exists() else export_silero(bundle), "ort", threads=1)

    probabilities = report("one stream", lambda: one_stream(model, frames))
    report(f"{arguments.streams} streams", lambda: many_streams(model, frames, arguments.streams))
    lines = [f"speech from {start:.2f} s to {end:.2f} s" for start, end in segments(probabilities)]
    print("\n".join(lines) or "no speech")


if __name__ == "__main__":
    try:
        main()
    except importlib.metadata.PackageNotFoundError:
        sys.exit("the model is missing; run `pip install --no-deps silero-vad`")
    except (rnnx.Error, OSError, ValueError) as error:
        sys.exit(str(error))
