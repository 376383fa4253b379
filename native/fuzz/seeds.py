"""seeds.py FOLDER [BUNDLE...]: the fuzzer's first inputs, from the tests' bundles and others."""

import json
import sys
import tempfile
from pathlib import Path

from support import handmade
from support.shared_data import ROOT


def compact(fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def seed(bundle: Path, probes: int) -> bytes:
    """Returns a bundle as one fuzzer input, trimmed because small inputs are searched faster."""
    files = {path.name: path.read_bytes() for path in bundle.iterdir()}
    manifest = json.loads(files["manifest.json"])
    del manifest["checksum"], manifest["files"], manifest["references"][probes:]
    del manifest["parity"][1:]

    def halves(name: str) -> list[bytes]:
        data = files.get(f"{name}.safetensors", b"")
        end = 8 + int.from_bytes(data[:8], "little")
        return [data[8:end], data[end:]]

    parts = [compact(manifest)[1:], *halves("reference"), files["model.onnx"]]
    parts += [files.get("tokenizer.json", b""), *halves("weights")]
    graphs = ["tensorrt", "kernels", "stream", "stream-tensorrt", "stream-kernels"]
    parts += [files.get(f"{name}.onnx", b"") for name in graphs]
    return b"\n~~~\n".join(parts)


def main(out: str, *others: str) -> None:
    Path(out).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        made = [handmade.bundle(Path(scratch, name), name) for name in handmade.PADDINGS]
        frozen = [ROOT / f"tests/frozen/format-{version}.rnnx" for version in (1, 2)]
        for index, bundle in enumerate([*frozen, *made, *others]):
            Path(out, f"seed-{index}").write_bytes(seed(Path(bundle), probes=5))


if __name__ == "__main__":
    main(*sys.argv[1:])
