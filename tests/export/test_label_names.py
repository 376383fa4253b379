"""The file of class names that `rnnx export --labels` takes."""

import pytest

import rnnx
from rnnx.export.label_names import read_labels

NAMES = ["very bad", "so-so", "très bon"]


@pytest.mark.parametrize(
    "text",
    [
        "very bad\nso-so\ntrès bon",
        "\ufeffvery bad \r\n\r\nso-so\r\ntrès bon\r\n\r\n",
        'label\n"very bad"\nso-so\ntrès bon\n',
        "very bad, so-so, très bon\n",
        "- very bad\n- so-so\n- très bon\n",
        "0 very bad\n1 so-so\n2 très bon\n",
        "so-so\t1\nvery bad\t0\ntrès bon\t2\n",
        'id;name\n1;"very bad"\n3;très bon\n2;so-so\n;\n',
        "sep=,\nClasses,\nid,label\n0.0,very bad\n1.0,so-so\n2.0,très bon\n",
        "names:\n  0: very bad\n  1: so-so\n  2: très bon\n",
        '["very bad", "so-so", "tr\\u00e8s bon"]',
        "{0: 'very bad', 1: 'so-so', 2: 'très bon'}",
        '{"so-so": 1, "très bon": 2, "very bad": 0}',
        '{"hidden_size": 4, "id2label": {"2": "très bon", "0": "very bad", "1": "so-so"}}',
    ],
)
def test_the_names_come_in_class_order(text, tmp_path):
    (tmp_path / "labels").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels") == NAMES


@pytest.mark.parametrize(
    "names",
    [["1 star", "2 stars"], ["[PAD]", "O", "#", ",", '"'], ["2", "1", "0"], ["cat, tabby", "dog"]],
)
def test_names_that_look_like_syntax_are_kept(names, tmp_path):
    (tmp_path / "labels").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels") == names


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n", "no names"),
        ("a\nb".encode("utf-16"), "save it as UTF-8"),
        (b'{"0": "a", "2": "b"}', "not the numbers from 0 to 1"),
        (b"0,a\n2,b\n", "have a gap"),
        (b"0,a,x\n1,b,y\n", "more columns"),
        (b'[["a"], ["b"]]', "other than names"),
    ],
)
def test_a_file_that_does_not_give_the_order_is_refused(data, cause, tmp_path):
    (tmp_path / "labels").write_bytes(data)
    with pytest.raises(rnnx.InputError, match=cause):
        read_labels(tmp_path / "labels")
