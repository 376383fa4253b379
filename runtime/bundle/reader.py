"""Opens a bundle. The native library reads and validates it, as it does for C programs."""

import ctypes
import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from rnnx.runtime import native
from rnnx.runtime.bundle.lowered_graph import with_weights
from rnnx.runtime.bundle.manifest import Manifest, decode_manifest
from rnnx.runtime.errors import BundleError, InputError

MANIFEST = "manifest.json"
GRAPH = "model.onnx"
LOWERED_GRAPH = "tensorrt.onnx"
KERNEL_GRAPH = "kernels.onnx"
# The counterparts of those three graphs that take and give the states that export has lifted.
STREAM_GRAPHS = {
    GRAPH: "stream.onnx",
    LOWERED_GRAPH: "stream-tensorrt.onnx",
    KERNEL_GRAPH: "stream-kernels.onnx",
}
WEIGHTS = "weights.safetensors"
REFERENCE = "reference.safetensors"
TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class Bundle:
    """A manifest and its files, either verified by `read_bundle` or drafted in memory by export.

    Files from disk have matched their hashes, so a later change there cannot reach an engine.
    """

    manifest: Manifest
    files: Mapping[str, bytes]

    @property
    def native_handle(self) -> native.Handle | None:
        """The native library's copy of this bundle, if it has one with the same manifest."""
        if isinstance(self.files, _NativeFiles) and self.files.manifest is self.manifest:
            return self.files.handle
        return None

    def graph(self, name: str) -> bytes:
        """Returns a complete graph. Only `model.onnx` is stored with its weights."""
        plain = self.files[GRAPH]
        return plain if name == GRAPH else with_weights(self.files[name], plain)

    def for_streams(self) -> "Bundle":
        """Returns the bundle that a graph engine opens for streams. It has no references."""
        if (manifest := self.manifest.for_streams) is self.manifest:
            return self
        files = {name: self.files[own] for name, own in STREAM_GRAPHS.items() if own in self.files}
        files[GRAPH] = self.graph(STREAM_GRAPHS[GRAPH])
        hashes = {name: fingerprint(data) for name, data in files.items()}
        return Bundle(replace(manifest, files=hashes), files)

    def without(self, name: str) -> "Bundle":
        """Returns the bundle as it would be without this optional file."""
        return Bundle(self.manifest, {n: data for n, data in self.files.items() if n != name})

    def tensors(self, name: str) -> dict[str, NDArray[Any]]:
        try:
            return safetensors.numpy.load(self.files[name])
        except safetensors.SafetensorError as error:
            raise BundleError(
                f"{name} cannot be read ({error}); export the bundle again"
            ) from error


class _NativeFiles(Mapping[str, bytes]):
    """The files of a bundle that the native library holds.

    The fused engines read the weights in place, so the large files stay there until Python asks
    for one. They are then all copied and the native bundle is freed, so none is held twice.
    """

    def __init__(self, handle: native.Handle) -> None:
        self.handle: native.Handle | None = handle
        self.manifest = decode_manifest(_copy_file(handle, MANIFEST))
        small = self.manifest.files.keys() & {REFERENCE, TOKENIZER}
        self._copies = {name: _copy_file(handle, name) for name in small}

    def __getitem__(self, name: str) -> bytes:
        handle = self.handle
        if handle and name in self and name not in self._copies:
            missing = self.keys() - self._copies.keys()
            self._copies |= {other: _copy_file(handle, other) for other in missing}
            self.handle = None
        return self._copies[name]

    def __contains__(self, name: object) -> bool:
        return name in self.manifest.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.manifest.files)

    def __len__(self) -> int:
        return len(self.manifest.files)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain dict, which is how Ray sends a bundle to its workers."""
        return dict, (dict(self),)


def _copy_file(handle: native.Handle, name: str) -> bytes:
    size = ctypes.c_size_t()
    address = native.library().rnnx_bundle_file(handle.pointer, name.encode(), size)
    if not address:
        raise BundleError(native.last_error())
    return bytes((ctypes.c_char * size.value).from_address(address))


def fingerprint(data: bytes) -> dict[str, Any]:
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def check_outside_bundles(out: Path) -> None:
    """Raises if `out`, a resolved path that is about to be written, lies inside a bundle."""
    for folder in out.parents:
        if os.path.exists(folder / MANIFEST) and os.path.exists(folder / REFERENCE):
            raise InputError(f"{out} is inside a bundle, which never changes; choose another --out")


def read_bundle(path: str | os.PathLike[str]) -> Bundle:
    try:
        folder = os.fsencode(Path(path))
    except TypeError as error:
        raise BundleError(f"give the path of a bundle, not {type(path).__name__}") from error
    except UnicodeError as error:
        raise BundleError(f"{path!r} is not a path; give a bundle's folder") from error
    if b"\0" in folder:
        raise BundleError(f"{path!r} is not a path; give a bundle's folder")
    library = native.library()
    files = _NativeFiles(native.Handle(library.rnnx_bundle_open, library.rnnx_bundle_free, folder))
    return Bundle(files.manifest, files)
