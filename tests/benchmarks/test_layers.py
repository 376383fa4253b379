from dataclasses import replace

import pytest

from rnnx.benchmarks import layers
from rnnx.benchmarks.layer_models import SHAPES


def cell(ragged, peer_seconds, **speedups):
    seconds = {name: [peer_seconds / speedup] for name, speedup in speedups.items()}
    peers = {layers.PEER: [peer_seconds], layers.PADDED_PEER: [peer_seconds / 2]}
    return layers.Cell(SHAPES[0], "1 x 1", ragged, seconds | peers)


def test_targets_are_geometric_means_and_the_lowest_leaves_short_calls_out():
    cells = [
        cell(False, 1e-3, fp32=1, fp16=1, int8=2),
        cell(False, 1e-3, fp32=4, fp16=2.25, int8=2),
        cell(True, 1e-3, fp32=1.5),
    ]
    hard = [cell(False, 1e-4, fp32=0.5), cell(False, 3e-4, fp32=0.9)]
    assert [row[1:] for row in layers.targets(cells, hard, "avx2")] == [
        ["0.95x", "0.90x", "missed"],
        ["1.20x", "2.00x", "met"],
        ["1.60x", "1.50x", "missed"],
        ["", "0.75x", ""],
        ["2.00x", "1.50x", "not judged: no VNNI here"],
        ["1.40x", "1.50x", "met"],
        ["3.30x", "2.00x", "not judged: no VNNI here"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.kind.__name__)
def test_each_model_is_timed_beside_a_peer_that_gives_its_answers(shape, tmp_path):
    small = replace(shape, units=8, even=((2, 5),), ragged=((4, 12),))
    cells = layers.measure(small, tmp_path, 0, ["fp32"])
    assert [(each.batch, set(each.seconds)) for each in cells] == [
        ("2 x 5", {"peer", "fp32"}),
        ("4 x 12", {"peer", "padded peer", "fp32"}),
    ]
    assert "4 x 12, ragged" in layers.cell_table(cells)
    manifest = layers.read_bundle(next(tmp_path.iterdir())).manifest
    assert (manifest.network, manifest.kernels["lengths"]) == (None, True)
