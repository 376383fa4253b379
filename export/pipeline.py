"""`export_model`: describe, trace, prove parity, publish."""

import copy
import importlib.metadata
import logging
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

import safetensors.numpy
import torch

from rnnx.export.graph import trace_graph
from rnnx.export.network import check_layers, describe, signature
from rnnx.export.parity import run_gate
from rnnx.export.publish import checked_destination, publish
from rnnx.models import AttBiLSTM, BiGRU, Rnn
from rnnx.models.base import RecurrentModel
from rnnx.runtime.bundle import GRAPH, REFERENCE, TOKENIZER, WEIGHTS, Bundle, fingerprint
from rnnx.runtime.errors import InputError, first_line
from rnnx.runtime.manifest import PRECISIONS, Limits, Manifest, Padding
from rnnx.runtime.text import Tokenizer

_log = logging.getLogger("rnnx")

_NAMES = {AttBiLSTM: "attbilstm", BiGRU: "bigru", Rnn: "rnn"}
# The gate runs PyTorch at the limits, so these bound its time and memory.
_MOST_ROWS, _MOST_STEPS = 1 << 14, 1 << 17
# One ONNX file is at most 2 GiB.
_MOST_WEIGHT_BYTES = 2_000_000_000


def export_model(
    module: torch.nn.Module,
    out: str | os.PathLike[str],
    *,
    precision: str = "fp32",
    max_batch: int = 256,
    max_length: int | None = None,
    pad_to: int | None = None,
    pad_id: int | None = None,
    tokenizer: str | None = None,
    labels: Sequence[str] | None = None,
) -> Path:
    """Writes a bundle of an `AttBiLSTM`, `BiGRU` or `Rnn`, if it matches the module.

    The module is left as it was, and is exported as in eval mode. `max_length` defaults to 4,096.
    `precision` is fp32, fp16 for a recurrence in half precision on a GPU, or int8 for `cpu`.
    `pad_to` is for a model trained on rows padded to that length, with zeros or `pad_id`.
    `tokenizer` is the text of a Hugging Face `tokenizer.json`, and `labels` are in class order.
    Returns the bundle's real path.
    """
    name = next((name for kind, name in _NAMES.items() if isinstance(module, kind)), None)
    if name is None or not isinstance(module, RecurrentModel):
        raise InputError(
            f"cannot export a {type(module).__name__}; give an AttBiLSTM, BiGRU or Rnn of "
            "rnnx.models, into which the originals' state dicts load unchanged"
        )
    if precision not in PRECISIONS:
        raise InputError(
            f"there is no precision {precision!r}; choose one of {', '.join(PRECISIONS)}"
        )
    limits = _limits(max_batch, max_length, pad_to)
    if pad_id is not None and pad_to is None:
        raise InputError("pad_id has no effect without pad_to; give both, or leave pad_id out")
    check_layers(module)
    out = checked_destination(out)
    if 4 * sum(parameter.numel() for parameter in module.parameters()) > _MOST_WEIGHT_BYTES:
        raise InputError("the weights pass 2 GB, which one ONNX file cannot hold; shrink the model")

    try:
        module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"the module cannot be copied ({first_line(error)}); "
            "load its state dict into a new one, and export that"
        ) from error
    for key, tensor in module.state_dict().items():
        if not tensor.isfinite().all():  # The probes reach only some of an embedding's rows.
            raise InputError(f"{key} holds NaN or infinity; export an earlier checkpoint")
        if precision == "fp16" and not tensor.half().isfinite().all():
            raise InputError(f"{key} holds values too large for fp16; export in fp32")
    network, weights = describe(module)
    inputs, outputs = signature(
        network,
        _whole("pad_id", 0 if pad_id is None else pad_id, 0, network.get("vocabulary", 1) - 1),
    )
    labels = module.labels if labels is None else labels
    manifest = Manifest(
        model=name,
        weights=module.origin,
        precision=precision,
        inputs=inputs,
        outputs=outputs,
        limits=limits,
        padding=Padding(ignored=True, pad_to=pad_to and limits.max_length),  # The gate checks it.
        labels=None if labels is None else _checked_labels(labels, *outputs[0].item_shape),
        network=network,
        tools={n: importlib.metadata.version(n) for n in ("rnnx", "torch", "onnx", "onnxscript")},
    )
    files = {WEIGHTS: safetensors.numpy.save(weights)}
    if (tokenizer := module.tokenizer if tokenizer is None else tokenizer) is not None:
        files[TOKENIZER] = _checked_tokenizer(tokenizer, manifest)

    _log.info("tracing the graph")
    files[GRAPH] = trace_graph(module, manifest).SerializeToString()
    _log.info("checking parity with PyTorch")
    findings = run_gate(module, Bundle(manifest, files))
    files[REFERENCE] = safetensors.numpy.save(findings.tensors)
    manifest = replace(
        manifest,
        references=findings.references,
        parity=findings.report,
        files={file: fingerprint(data) for file, data in sorted(files.items())},
    )
    publish(Bundle(manifest, files), out)
    return out


def _whole(name: str, value: int, least: int, most: int) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def _limits(max_batch: int, max_length: int | None, pad_to: int | None) -> Limits:
    if pad_to is None:
        length = _whole("max_length", 4096 if max_length is None else max_length, 1, _MOST_STEPS)
    elif max_length in (None, pad_to):
        length = _whole("pad_to", pad_to, 1, _MOST_STEPS)
    else:
        raise InputError("pad_to is also the longest row; leave max_length out")
    return Limits(_whole("max_batch", max_batch, 1, _MOST_ROWS), length)


def _checked_labels(labels: Sequence[str], classes: int) -> list[str]:
    if isinstance(labels, Mapping | Set | str | bytes) or not isinstance(labels, Iterable):
        raise InputError(f"labels is a {type(labels).__name__}; give a list in class order")
    names = [str(label) for label in labels]
    if not len(names) == len(set(names)) == classes:
        raise InputError(
            f"the model has {classes} outputs, and there are {len(set(names))} distinct labels in "
            f"a list of {len(names)}; give one for each"
        )
    return names


def _checked_tokenizer(definition: str, manifest: Manifest) -> bytes:
    vocabulary = manifest.sequence.vocabulary
    if vocabulary is None:
        raise InputError("only a model with token input takes a tokenizer; leave it out")
    if (largest := Tokenizer(definition).largest_id()) >= vocabulary:
        raise InputError(
            f"the tokenizer gives ids up to {largest}, and the embedding has {vocabulary} rows; "
            "give the one that the model was trained with"
        )
    return definition.encode()
