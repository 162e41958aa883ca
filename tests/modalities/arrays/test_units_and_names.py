"""Data must keep its units, its order and its names from input to output."""

import numpy as np
import pytest
from PIL import Image
from toys import (
    SMALL_TRANSFORMER,
    SMALL_UNET,
    make_shaded_images,
    make_vectors,
    write_image_directory,
)

import backdrift
from backdrift import InputError

SHORT_RUN = {"steps": 2, "network_size": SMALL_UNET}


def test_run_on_resized_array_resumes_and_scores(tmp_path):
    images = make_shaded_images(8, (16, 16, 3))[0]
    backdrift.train(images, tmp_path, size="8x8", steps=1, network_size={"widths": (16, 16)})
    model = backdrift.train(images, tmp_path, steps=2, network_size={"widths": (16, 16)})
    assert model.history.step == 2 and model.score(images).bits_per_dim > 0


def test_tuned_model_covers_new_value_range(tmp_path):
    data = np.random.default_rng(0).random((200, 2))
    backdrift.train(data, tmp_path / "base", steps=1)
    tuned = backdrift.train(data + 1, tmp_path / "tuned", base=tmp_path / "base", steps=100)
    assert tuned.sample(50, seed=0).mean() > 1.2
    with pytest.raises(InputError, match="not tuned from other"):
        backdrift.train(data + 1, tmp_path / "tuned", base="other", steps=200)


def test_eight_bit_files_are_rejected_by_a_model_in_other_units(tmp_path):
    model = backdrift.train(make_shaded_images()[0] / 255, **SHORT_RUN)
    with pytest.raises(InputError, match="other units"):
        model.score(write_image_directory(tmp_path, *make_shaded_images(2)))


def test_label_maps_keep_their_values_in_png_files(tmp_path):
    model = backdrift.train(make_shaded_images()[0] // 64, **SHORT_RUN)
    samples = model.sample(5, seed=0)
    model.write(samples, tmp_path)
    assert np.array_equal([Image.open(path) for path in sorted(tmp_path.iterdir())], samples)


def test_returned_classifier_accepts_class_names(tmp_path):
    labels = np.arange(90) % 3 + 1
    data = 10.0 * labels[:, None] + make_vectors(90)[:, 1:]
    model = backdrift.train(data, steps=2)
    classifier = backdrift.train_classifier(model, data, tmp_path, labels=labels, steps=20)
    by_directory, by_function = (
        model.sample(4, label=3, classifier=source, seed=0) for source in (tmp_path, classifier)
    )
    assert np.array_equal(by_directory, by_function)


def test_archive_validation_split_is_used(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", x_train=make_vectors(40), x_val=make_vectors(7, seed=1))
    model = backdrift.train(tmp_path / "a.npz", steps=1)
    assert "40 to train on, 7 held out" in capsys.readouterr().err
    assert len(model.score(tmp_path / "a.npz").per_example) == 7


def test_fill_keeps_fasta_headers(tmp_path):
    model = backdrift.train(iter(["MK", "AA"]), steps=1, network_size=SMALL_TRANSFORMER)
    (tmp_path / "a.fa").write_text(">mine v2\nM[MASK]\n")
    model.write(model.fill(tmp_path / "a.fa"), tmp_path / "b.fa")
    assert (tmp_path / "b.fa").read_text().startswith(">mine v2\nM")
