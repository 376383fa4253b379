"""Python and C take and refuse the same bundles, and Python copes with all that C takes."""

import functools
import json
import operator
import shutil

import pytest
from click.testing import CliRunner

import rnnx
from rnnx.cli import main

from support import c_api, handmade
from support.bundle_edits import resealed
from support.shared_data import ROOT

pytestmark = pytest.mark.slow
GONE = object()
VALUES = [GONE, None, True, -1, 0, 1, 2, 0.5, 2**31, "", "int64", [], {}]
NEW_IN_FORMAT_2 = ("constants", "kernels", "longest_proved", "stream")


def places(value, path=()):
    """Yields the path of every value in a manifest, but only the first entry of the long lists."""
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, list):
        parts = enumerate(value[:1] if path[0] in ("parity", "references") else value)
    else:
        parts = ()
    for key, part in parts:
        yield (*path, key)
        yield from places(part, (*path, key))


def change(place, value, manifest):
    holder = functools.reduce(operator.getitem, place[:-1], manifest)
    if value is GONE:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value


@pytest.mark.parametrize(("engine", "version"), [("cpu", 1), ("ort", None), ("ort", 2)])
def test_any_value_in_any_field_gives_both_the_same_verdict(engine, version, prefix, tmp_path):
    source, path = ROOT / f"tests/frozen/format-{version}.rnnx", tmp_path / "m"
    if version is None:
        source = handmade.bundle(tmp_path / "source")
    library, verdicts, disputed = c_api.library(prefix), set(), []
    for place in places(json.loads((source / "manifest.json").read_text())):
        if version == 2 and place[0] not in NEW_IN_FORMAT_2:
            continue
        for value in VALUES:
            resealed(source, path, functools.partial(change, place, value))
            in_c = opens(c_api.Failure, c_api.Handle, library, path, engine)
            if opens(rnnx.Error, rnnx.load, path, engine, threads=1) is not in_c:
                disputed.append((place, value, in_c))
            if in_c:
                CliRunner().invoke(main, ["inspect", str(path)], catch_exceptions=False)
            verdicts.add(in_c)
            shutil.rmtree(path)
    assert (disputed, verdicts) == ([], {True, False})


def opens(refusal, opener, *arguments, **options):
    try:
        opener(*arguments, **options).close()
    except refusal:
        return False
    return True
