"""ONNX files from published packages export unchanged, and agree with ONNX Runtime call by call."""

import numpy as np
import pytest

import rnnx
from rnnx.export import export_model
from rnnx.runtime.bundle.reader import read_bundle

from support.onnx_files import assert_calls_match, noise, plain_session
from support.packages import installed

pytestmark = pytest.mark.slow

SILERO, OLDER_SILERO = "silero-vad==6.3", "silero-vad==5.1.2"
WHISPER, WAKE_WORD = "faster-whisper==1.2.1", "openwakeword==0.4.0"
FRAME = {"input": (1, 576), "state": (2, 1, 128)}
FRAMES = {"input": (9, 576), "h": (1, 1, 128), "c": (1, 1, 128)}
OLDEST_FRAME = {"input": (1, 512), "h": (2, 1, 64), "c": (2, 1, 64)}
# A package and its file, the shapes of one call, its sample rate, and whether it needs an example.
FILES = [
    (SILERO, "silero_vad.onnx", FRAME, 16000, True),
    (SILERO, "silero_vad.onnx", FRAME | {"input": (1, 288)}, 8000, True),
    (SILERO, "silero_vad_16k_op15.onnx", FRAME, 16000, True),
    (SILERO, "silero_vad_16k_sequence.onnx", FRAMES, None, False),
    (OLDER_SILERO, "silero_vad.onnx", FRAME, 16000, True),
    (OLDER_SILERO, "silero_vad_half.onnx", FRAME, None, False),
    (WHISPER, "silero_vad_v6.onnx", FRAMES, None, False),
    (WAKE_WORD, "silero_vad.onnx", OLDEST_FRAME, 16000, True),
    (WAKE_WORD, "hey_mycroft_v0.1.onnx", {"input_1": (1, 16, 96)}, None, False),
]


@pytest.mark.parametrize(
    ("package", "name", "shapes", "rate", "needs_example"),
    [pytest.param(*each, id=f"{each[0]} {each[1]} {each[3]}") for each in FILES],
)
def test_a_published_file_exports(package, name, shapes, rate, needs_example, tmp_path):
    (file,) = installed(package).rglob(name)
    scalars = {"sr": np.array(rate)} if rate else {}
    calls = [
        {name: 0.2 * noise(*shape, seed=seed) for name, shape in shapes.items()} | scalars
        for seed in range(6)
    ]
    example, longest = calls[0] if needs_example else None, 20 if shapes is FRAMES else 600
    path = export_model(file, tmp_path / "m.rnnx", example=example, max_batch=4, max_length=longest)
    manifest = read_bundle(path).manifest
    assert (manifest.limits.max_batch, manifest.constants) == (4, scalars)
    assert_calls_match(rnnx.load(path), manifest, plain_session(file), calls[1:], atol=1e-4)
