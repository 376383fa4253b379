"""`export_model`, which checks its arguments, runs the export and publishes the bundle."""

import importlib.metadata
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from torch import nn

from rnnx.export.built_in import BuiltInExport
from rnnx.export.fusion.from_module import check_layers
from rnnx.export.options import ExportOptions
from rnnx.export.parity.probes import draw_noise
from rnnx.export.publish import checked_destination, publish
from rnnx.export.samples import sample_probes
from rnnx.export.sources.opening import checked_copy, open_source
from rnnx.export.streaming.proof import with_streams
from rnnx.export.user_model import UserModelExport
from rnnx.models import AttBiLSTM, BiGRU, Rnn
from rnnx.models.base import RecurrentModel
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.bundle.reader import TOKENIZER, Bundle, fingerprint
from rnnx.runtime.bundle.reference import evidence
from rnnx.runtime.errors import InputError
from rnnx.runtime.text.entities import EntityMarks
from rnnx.runtime.text.tokenizer import Tokenizer

_log = logging.getLogger("rnnx")


def export_model(
    module: nn.Module | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    example: Any = None,
    axes: Mapping[str, str] | None = None,
    method: str | None = None,
    state: Mapping[str, str] | None = None,
    precision: str = "fp32",
    samples: Iterable[Any] | Callable[[], Iterable[Any]] | str | os.PathLike[str] | None = None,
    max_batch: int = 256,
    max_length: int | None = None,
    pad_to: int | None = None,
    pad_id: int | None = None,
    tokenizer: str | None = None,
    labels: Sequence[str] | None = None,
    entity_marks: EntityMarks | None = None,
) -> Path:
    """Writes a bundle of a module or of an ONNX file, if it matches the original.

    The module is left as it was, and is exported as in eval mode. Any but an `AttBiLSTM`, `BiGRU`
    or `Rnn` needs an `example`: the arguments of `forward`, as a tuple or a dict, or a function of
    `(batch, time)` that gives them. `axes` states what the example leaves ambiguous, as in
    `{"x": "time,batch", "n": "lengths"}`. `max_length` defaults to 4,096.
    `method` names the method to export in place of `forward`. `state` maps each input that holds
    a state to the output that gives its next value, for a model whose streams cannot find that.
    `precision` is fp32, fp16 for a recurrence in half precision on a GPU, or int8 for `cpu`.
    `samples` are real inputs on which parity is checked too, and which the bundle does not store:
    batches that are each like `example`, a function that gives those, or the path of a data file.
    `pad_to` is for a model trained on rows padded to that length, with zeros or `pad_id`.
    `tokenizer` is the text of a Hugging Face `tokenizer.json`, and `labels` are in class order.
    `entity_marks` states that texts must mark `<e1>` and `<e2>`, and the order that the model was
    trained on: `e1-first` or `any-order`.
    Returns the bundle's real path.
    """
    options = ExportOptions.checked(
        precision, axes, max_batch, max_length, pad_to, pad_id, method, state
    )
    out = checked_destination(out)
    if isinstance(module, RecurrentModel):
        tokenizer = module.tokenizer if tokenizer is None else tokenizer
        labels = module.labels if labels is None else labels
    if entity_marks not in (None, *get_args(EntityMarks)):
        raise InputError(f"entity_marks must be 'e1-first' or 'any-order', not {entity_marks!r}")
    if entity_marks and tokenizer is None:
        raise InputError("entity_marks is for a model that takes text; give its tokenizer too")
    if isinstance(module, RecurrentModel):
        entity_marks = entity_marks or module.entity_marks
    export: BuiltInExport | UserModelExport
    if (
        example is None
        and not (axes or method or state)
        and isinstance(module, AttBiLSTM | BiGRU | Rnn)
    ):
        check_layers(module)
        export = BuiltInExport(checked_copy(module), options)
    else:
        export = UserModelExport(open_source(module, example, options), options)
    labels = None if labels is None else _checked_labels(labels, export.manifest)
    if entity_marks and export.manifest.outputs[0].role == "step":
        raise InputError(
            "entity_marks is for a classifier, and this model is a tagger; leave it out"
        )
    files = {} if tokenizer is None else {TOKENIZER: _checked_tokenizer(tokenizer, export.manifest)}
    probes = []
    if samples is not None:
        probes = sample_probes(samples, export.manifest, export.oracle, export.to_feed, tokenizer)

    draft = export.run(probes)
    draw, states, real = (
        (export.draw, export.states, export.real_probes)
        if isinstance(export, UserModelExport)
        else (draw_noise, {}, probes)
    )
    required = bool(options.state)
    draft = with_streams(draft, export.graph, export.oracle, draw, states, required, real)
    files = {**files, **draft.files}
    manifest = replace(
        draft.manifest,
        labels=labels,
        entity_marks=entity_marks,
        tools={n: importlib.metadata.version(n) for n in ("rnnx", "torch", "onnx", "onnxscript")},
        files={file: fingerprint(data) for file, data in sorted(files.items())},
    )
    publish(Bundle(manifest, files), out)
    if precision != "fp32" and not manifest.samples:
        _log.warning("parity was checked on %s", evidence(manifest))
    return out


def _checked_labels(labels: Sequence[str], manifest: Manifest) -> list[str]:
    classes = math.prod(manifest.outputs[0].item_shape)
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
    if vocabulary is None or len(manifest.data_inputs) > 1 or manifest.sequence.item_shape:
        raise InputError(
            "only a model with token input, and no other, takes a tokenizer; leave it out"
        )
    if (largest := Tokenizer(definition).largest_id()) >= vocabulary:
        raise InputError(
            f"the tokenizer gives ids up to {largest}, and the embedding has {vocabulary} rows; "
            "give the one that the model was trained with"
        )
    return definition.encode()
