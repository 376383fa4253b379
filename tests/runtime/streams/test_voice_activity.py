"""examples/voice_activity.py, on the real silero-vad model."""

import importlib
import os
import re
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

import rnnx

from support.packages import installed
from support.served import in_thread, tensors, through_tritonclient
from support.shared_data import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("voice_activity")


def wav(data, kind=1, channels=1, rate=16000, bits=16, extension=b""):
    block = channels * bits // 8
    fields = struct.pack("<HHIIHH", kind, channels, rate, rate * block, block, bits) + extension
    chunks = [(b"fmt ", fields), (b"LIST", b"odd"), (b"data", data)]
    body = b"".join(n + struct.pack("<I", len(c)) + c + bytes(len(c) % 2) for n, c in chunks)
    return b"RIFF" + struct.pack("<I", len(body) + 4) + b"WAVE" + body


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)


def pcm(samples, width):
    return b"".join(
        int(value * 256**width / 2).to_bytes(width, "little", signed=True) for value in samples.flat
    )


FILES = {
    "8-bit": wav(np.uint8(128.5 + 128 * tone(16000)).tobytes(), bits=8),
    "8 kHz": wav(pcm(tone(8000), 2), rate=8000),
    "stereo": wav(pcm(np.outer(tone(44100), [0.5, 1.5]), 3), channels=2, rate=44100, bits=24),
    "32-bit": wav(pcm(tone(16000), 4), bits=32),
    "double": wav(tone(16000).tobytes(), kind=3, bits=64),
    "extensible float": wav(
        np.float32(tone(48000)).tobytes(), 0xFFFE, 1, 48000, 32, bytes(8) + b"\3" + bytes(15)
    ),
    "from a pipe": wav(b"")[:-4] + b"\xff" * 4 + pcm(tone(16000), 2) + b".",
}


@pytest.mark.parametrize("kind", FILES)
def test_each_kind_of_wav_file_gives_the_same_audio(kind, example, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(FILES[kind])
    got = example.read_wav(path, 16000)
    np.testing.assert_allclose(got, tone(16000), atol=5e-3 if kind == "8-bit" else 1e-4)


def test_a_file_that_cannot_be_read_gets_its_cause(example, tmp_path):
    for cause, data in {
        "is not a WAV file": b"ID3 and an MP3",
        "is cut short": wav(b"ab")[:30],
        "neither PCM nor float": wav(b"ab", kind=7, bits=8),
        "holds no audio": wav(b""),
        "claims 0 channels": wav(b"ab", channels=0),
        "NaN or infinite": wav(np.float32([np.nan]).tobytes(), kind=3, bits=32),
    }.items():
        (path := tmp_path / "a.wav").write_bytes(data)
        with pytest.raises(ValueError, match=cause):
            example.read_wav(path, 16000)


def test_short_pauses_are_bridged_and_short_sounds_dropped(example):
    found = example.segments([0.4, *[0.9] * 5, 0.4, 0, 0, *[0.6] * 4, *[0] * 9, 0.9, 0.9, 0])
    np.testing.assert_allclose(found, [[0.032, 13 * 0.032]])


def vowels(seconds):
    """Returns a voice that glides between vowels, as the harmonics of a pitch under formants."""
    time = np.arange(int(seconds * 16000))[:, None] / 16000
    pitch = 130 - 25 * time / seconds + 8 * np.sin(2 * np.pi * 3 * time)
    harmonics, glide = np.arange(1, 35), np.sin(2 * np.pi * 2.5 * time)
    formants = 520 + 220 * glide, 1600 - 500 * glide, 2600
    gain = sum(1 / (1 + ((harmonics * pitch - formant) / 70) ** 2) for formant in formants)
    phase = 2 * np.pi * np.cumsum(pitch, axis=0) / 16000
    voice = (gain / harmonics**0.5 * np.sin(harmonics * phase)).sum(axis=1)
    return 0.3 * voice / np.abs(voice).max() * (0.7 + 0.3 * np.sin(2 * np.pi * 4 * time[:, 0]))


@pytest.mark.slow
def test_it_finds_the_speech_with_the_probabilities_of_the_packages_wrapper(
    example, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(package := installed("silero-vad==6.3"))
    audio = np.concatenate([np.zeros(8000), vowels(1), np.zeros(8100)])
    (path := tmp_path / "a.wav").write_bytes(wav(pcm(audio, 2)))
    done = subprocess.run(
        [sys.executable, example.__file__, path, "--bundle", tmp_path / "m.rnnx"],
        env=os.environ | {"PYTHONPATH": str(package)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(?m)^(.*): \d+ us a frame, or [\d,]+ streams", done.stdout) == [
        "one stream",
        "256 streams",
    ]
    (segment,) = re.findall(r"speech from (\S+) s to (\S+) s", done.stdout)
    np.testing.assert_allclose(np.float64(segment), [0.5, 1.5], atol=0.2)

    samples = example.read_wav(path, 16000)
    wrapper = importlib.import_module("silero_vad").load_silero_vad(onnx=True)
    expected = wrapper.audio_forward(torch.tensor(samples), 16000)[0].numpy()
    model, frames = rnnx.load(tmp_path / "m.rnnx"), example.frames_of(samples)
    np.testing.assert_allclose(example.one_stream(model, frames), expected, atol=1e-5)
    np.testing.assert_allclose(example.many_streams(model, frames, 256)[0], expected, atol=1e-5)

    # The package's own callers send the sample rate, which the bundle has fixed.
    from tritonclient.http import InferenceServerClient, InferenceServerException

    rates = [{}, {"sr": np.array([16000])}, {"sr": np.array([16000], np.int32)}]
    with in_thread({"m": tmp_path / "m.rnnx"}, "ort") as server:
        del server.app.endpoints[0].executor.engine.run  # The tap reads a time axis.
        with InferenceServerClient(server.url) as client:

            def speech(index, binary=True, **more):
                arrays = {"input": frames[index][None], **more}
                place = {} if "state" in more else {"sequence_id": 1, "sequence_start": not index}
                return through_tritonclient(client, "m", arrays, binary, **place)["output"].item()

            got = [speech(i, i % 2 == 0, **rates[i % 3]) for i in range(len(frames))]
            np.testing.assert_allclose(got, expected, atol=1e-5)
            for rate in rates:
                first = speech(0, state=np.zeros((2, 1, 128), np.float32), **rate)
                np.testing.assert_allclose(first, expected[0], atol=1e-5)
            with pytest.raises(InferenceServerException, match="sr was fixed at 16000"):
                speech(1, sr=np.array([8000]))
        scalar = tensors(input=frames[:1], sr=np.array(16000))
        scalar["parameters"] = {"sequence_id": 2, "sequence_start": True}
        first = server.call("/v2/models/m/infer", scalar).outputs["output"]
        np.testing.assert_allclose(first.item(), expected[0], atol=1e-5)
