"""A bundle, read whole and checked against its hashes."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from rnnx.runtime.errors import BundleError
from rnnx.runtime.manifest import MANIFEST_REMEDY, Manifest, decode_manifest

MANIFEST = "manifest.json"
GRAPH = "model.onnx"
WEIGHTS = "weights.safetensors"
REFERENCE = "reference.safetensors"
TOKENIZER = "tokenizer.json"

_MAX_MANIFEST_BYTES = 64 << 20
_REMEDY = "copy or export the bundle again"


@dataclass(frozen=True)
class Bundle:
    """Holds the bytes that were hashed, so a later change on disk cannot reach an engine."""

    manifest: Manifest
    files: dict[str, bytes]

    def tensors(self, name: str) -> dict[str, NDArray[Any]]:
        try:
            return safetensors.numpy.load(self.files[name])
        except safetensors.SafetensorError as error:
            raise BundleError(f"{name} cannot be read ({error}); {_REMEDY}") from error


def fingerprint(data: bytes) -> dict[str, Any]:
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def read_bundle(path: str | os.PathLike[str]) -> Bundle:
    try:
        folder = Path(path)
    except TypeError as error:
        raise BundleError(f"give the path of a bundle, not {type(path).__name__}") from error
    try:
        manifest = _read_manifest(folder)
        return Bundle(manifest, {n: _read_file(folder / n, f) for n, f in manifest.files.items()})
    except BundleError as error:
        raise BundleError(f"{folder}: {error}") from error
    except OSError as error:
        raise BundleError(f"cannot read {error.filename or folder}: {error.strerror}") from error


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"{MANIFEST} is missing" if folder.is_dir() else "there is no such folder"
        raise BundleError(f"{cause}; give a bundle that `rnnx export` made")
    if path.stat().st_size > _MAX_MANIFEST_BYTES:
        raise BundleError(f"{MANIFEST} is over {_MAX_MANIFEST_BYTES >> 20} MiB; {MANIFEST_REMEDY}")
    manifest = decode_manifest(path.read_bytes())
    required = {GRAPH, REFERENCE} | ({WEIGHTS} if manifest.network else set())
    if set(manifest.files) - {TOKENIZER} != required or not manifest.references:
        raise BundleError(
            f"{MANIFEST} does not list a bundle's files and references; {MANIFEST_REMEDY}"
        )
    return manifest


def _read_file(path: Path, expected: dict[str, Any]) -> bytes:
    if not path.is_file():
        raise BundleError(f"{path.name} is missing; {_REMEDY}")
    if (size := path.stat().st_size) != expected.get("bytes"):
        raise BundleError(
            f"{path.name} is truncated or altered: it has {size} bytes, "
            f"not {expected.get('bytes')}; {_REMEDY}"
        )
    data = path.read_bytes()
    if fingerprint(data) != expected:
        raise BundleError(f"{path.name} was altered: its hash does not match; {_REMEDY}")
    return data
