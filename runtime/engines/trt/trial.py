"""Tries a bundle on TensorRT in a process of its own, since its compiler may hang on a loop."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.engines.trt.builder import why_not_buildable

SECONDS = 45  # TensorRT for RTX takes a few, and the other flavours only parse the graph.


def why_not_buildable_apart(bundle: Bundle) -> str | None:
    """Is `why_not_buildable`, but raises `TimeoutError` if the compiler does not finish."""
    files = {name: bytes(data) for name, data in bundle.files.items()}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        command = sys.executable, "-P", "-m", __name__, answer
        given = pickle.dumps(Bundle(bundle.manifest, files))
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            ended = subprocess.run(
                command, input=given, capture_output=True, timeout=SECONDS, env=env
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"its compiler did not finish in {SECONDS} s") from None
        if not answer.exists():
            return f"its compiler crashed, with status {ended.returncode}"
        return answer.read_text() or None


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(why_not_buildable(pickle.load(sys.stdin.buffer)) or "")
