import numpy as np
import pytest

import backdrift
from backdrift import InputError
from backdrift.data.detection import read_labels

NAMES = np.array(["x/1.png", "x/2.png", "y/10.png"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat\ndog\ncat\n"),
        ("a.txt", "\ufeff cat \r\n\r\ndog\r\ncat"),
        ("a.csv", 'Label\n"cat"\n"dog"\n"cat"\n'),
        ("a.csv", "cat,\ndog,\ncat,\n,\n"),
        ("a.csv", ",label\n0,cat\n1,dog\n2,cat\n"),
        ("a.csv", "filename,label\n2.png,dog\n10.png,cat\n1.png,cat\n7.png,owl\n"),
        ("a.csv", "cat;10\ndog;2\ncat;1\n"),
        ("a.tsv", "size\tfile\tclass\n5\tx\\2.png\tdog\n5\tx\\1.png\tcat\n6\ty\\10.png\tcat\n"),
        ("a.txt", "x/2.png, dog\nx/1.png, cat\ny/10.png, cat\n"),
    ],
)
def test_label_files_give_each_example_its_class(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_labels(tmp_path / name, 3, NAMES).tolist() == ["cat", "dog", "cat"]


def test_examples_without_names_take_the_label_column_in_order(tmp_path):
    (tmp_path / "a.csv").write_text('note,label\nx,cat\ny,"dog;\nwolf"\nz,cat\n')
    assert read_labels(tmp_path / "a.csv", 3).tolist() == ["cat", "dog;\nwolf", "cat"]


def test_class_name_may_contain_a_comma(tmp_path):
    expected = ["tench, Tinca", "hen, Gallus", "tench, Tinca"]
    (tmp_path / "a.txt").write_text("\n".join(expected))
    assert read_labels(tmp_path / "a.txt", 3).tolist() == expected


@pytest.mark.parametrize(
    ("text", "names", "cause"),
    [
        ("", None, "0 labels for 3 examples"),
        ("owl\ncat\ndog\ncat\n", None, "4 labels for 3 examples"),
        ("0.13\n2.7\n1.9\n", None, "decimal numbers.*`condition`"),
        ("1.png,cat\n2.png,dog\n10.png,cat\n", None, "no names to match"),
        ("x/1.png,cat\nx/2.png,dog\n", NAMES, "such as 'y/10.png'"),
        ("1.png,cat\n2.png,\n10.png,cat\n", NAMES, "no label for example 1"),
        ("1.png,cat\n2.png,dog\n10.png,cat\n1.png,dog\n", NAMES, "two different labels"),
        ("1.png,cat,a\n2.png,dog,b\n10.png,cat,c\n", NAMES, "3 columns"),
    ],
)
def test_ambiguous_label_files_are_rejected(tmp_path, text, names, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_labels(tmp_path / "a.csv", 3, names)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.fa", ">a first\nCCC\n>b\nOO\n>c\nC\n"), ("a.smi", "CCC a\nOO\tb\t0.5\nC c\n")],
)
def test_training_matches_labels_to_records_by_name(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (tmp_path / "labels.csv").write_text("id,label\nb,oxygen\nc,carbon\na,carbon\n")
    model = backdrift.train(tmp_path / name, labels=tmp_path / "labels.csv", steps=1)
    assert model.labels == ["carbon", "oxygen"]
    assert model.codec.length_counts[1:, :4].tolist() == [[0, 1, 0, 1], [0, 0, 1, 0]]
