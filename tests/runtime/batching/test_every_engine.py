"""This stands apart from test_batcher.py, whose serving packages a machine with a GPU may lack."""

import rnnx

from support import zoo
from support.reference import assert_matches


def test_every_engine_runs_behind_the_batcher(load, bundle):
    module = zoo.module("attbilstm-ids")
    requests = [zoo.rows_for(module, [length], seed=length) for length in (3, 9, 1)]
    with load(bundle("attbilstm-ids")) as model, rnnx.Batcher(model) as batcher:
        for rows, future in [(rows, batcher.submit(rows)) for rows in requests]:
            assert_matches(module, rows, future.result())
