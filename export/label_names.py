"""Reads the names of a model's classes from a file, in the forms that training code saves."""

import ast
import contextlib
import csv
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rnnx.runtime.errors import InputError

_LARGEST_FILE = 256 << 20
_SEPARATORS = "\t,;:|= "
_HEADERS = {"label", "labels", "label_name", "class", "classes", "class_name"}
_REMEDY = "give one name a line in class order, or a JSON list of the names"


def read_text(path: Path) -> str:
    """Returns the text of a file that goes into a bundle, such as a tokenizer's."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or len(text) > _LARGEST_FILE:
        raise InputError(f"{path} is not UTF-8 text of at most 256 MiB; save it as UTF-8")
    return text


def read_labels(path: Path) -> list[str]:
    """Returns the names in class order, from lines, an index and a name on each line, or JSON."""
    text = read_text(path).strip()
    try:
        value = _as_literal(text)
        if value is None and path.suffix.lower() == ".json":
            raise InputError("it is not a JSON list or object")
        names = _from_lines(text) if value is None else _from_literal(value)
        if not names or not all(names):
            raise InputError("it has no names, or an empty one")
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}; {_REMEDY}") from error
    return names


def _as_literal(text: str) -> Any:
    """Parses a JSON or Python list or dict. A name such as [PAD] starts as one does."""
    for parse in (json.loads, ast.literal_eval) if text.startswith(("[", "{")) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return None


def _from_literal(value: Any) -> list[str]:
    if isinstance(value, dict):
        for key in ("id2label", "label2id", "labels", "classes"):  # A Hugging Face config has two.
            if isinstance(value.get(key), dict | list):
                return _from_literal(value[key])
    parts = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list) or not all(
        isinstance(p, str | int | float) for p in parts
    ):
        raise InputError("it holds something other than names")
    if isinstance(value, list):
        return [str(name) for name in value]
    pairs = [(str(key), str(part)) for key, part in value.items()]
    # JSON's keys are always strings, so it is the values' type that shows which side is the index.
    pairs = [pair[::-1] for pair in pairs] if all(type(p) is int for p in parts) else pairs
    if (names := _by_index(pairs, first=0)) is None:
        raise InputError(f"its class indices are not the numbers from 0 to {len(pairs) - 1}")
    return names


def _from_lines(text: str) -> list[str]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if len(lines) == 1:
        return max((_cells(lines[0], separator) for separator in "\t,;"), key=len)
    for separator in _SEPARATORS:
        if (names := _from_columns(lines, separator)) is not None:
            return names
    if any("\t" in line for line in lines):
        raise InputError("it has several columns, and they are not a class index and a name")
    if all(line.startswith("- ") for line in lines):
        lines = [line[2:] for line in lines]
    if all(line.endswith(",") for line in lines[:-1]):
        lines = [line.removesuffix(",") for line in lines]
    quoted = (len(line) > 2 and line[0] == line[-1] == '"' for line in lines)
    names = [_cells(line, "\t")[0] if q else line for line, q in zip(lines, quoted, strict=True)]
    return names[1:] if names and names[0].lower() in _HEADERS else names


def _from_columns(lines: list[str], separator: str) -> list[str] | None:
    """Reads lines that have an index before or after the name, below any title and header."""
    rows = [_cells(line, separator) for line in lines]
    rows = [row for row in rows if any(row)]  # A spreadsheet saves an empty row as separators.
    for at, rest in (0, slice(1, None)), (-1, slice(-1)):
        pairs = [(row[at].removesuffix(".0"), separator.join(row[rest])) for row in rows]
        pairs = list(itertools.dropwhile(lambda pair: not pair[0].isdecimal(), pairs))
        # After a space, a count from 1 is part of the names, as in "1 star" and "2 stars".
        for first in (0,) if separator == " " else (0, 1):
            names = _by_index(pairs, first)
            if names and all(names) and len(set(names)) == len(names) > 1:
                if separator in "\t,;" and len(rows[-1]) > 2:
                    raise InputError("it has more columns than a class index and a name")
                return names
        numbered = len(pairs) > 1 and all(index.isdecimal() and name for index, name in pairs)
        if numbered and separator in "\t,;":
            raise InputError("its class indices have a gap, or it repeats an index or a name")
    return None


def _cells(line: str, separator: str) -> list[str]:
    cells = [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells


def _by_index(pairs: Iterable[tuple[str, str]], first: int) -> list[str] | None:
    """Orders the names by their indices, or returns None unless those count up from `first`."""
    ordered = sorted(pairs, key=lambda pair: (len(pair[0].lstrip("0")), pair[0].lstrip("0")))
    counted = (
        index.isdecimal() and index.lstrip("0") == str(at).lstrip("0")
        for at, (index, _) in enumerate(ordered, first)
    )
    return [name for _, name in ordered] if all(counted) else None
