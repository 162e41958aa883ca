import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from torch.utils.data import DataLoader, TensorDataset
from toys import fit_codec, make_shaded_images, make_vectors, write_image_directory

import backdrift
from backdrift import InputError
from backdrift.data import cache
from backdrift.data.arrays.array_files import read_array
from backdrift.data.detection import find_validation_split
from backdrift.modalities.registry import fit_modality
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.text.codec import TextCodec
from backdrift.settings import Settings

IMAGES = make_shaded_images(6)[0]
CLASSES = np.arange(6) % 2


def assert_reads_images(source, labels=("0", "1") * 3):
    modality, fitted = fit_modality(source, Settings())
    for dataset in fitted, modality.read(source, "train"):
        assert np.array_equal(dataset.values, IMAGES) and dataset.values.dtype == np.uint8
        assert dataset.labels is None if labels is None else tuple(dataset.labels) == labels


@pytest.mark.parametrize(
    "source",
    [
        {"image": IMAGES, "label": CLASSES},
        {"X": list(torch.from_numpy(IMAGES)), "y": CLASSES.tolist(), "version": 2},
        (IMAGES, CLASSES),
        [torch.from_numpy(IMAGES), torch.from_numpy(CLASSES)],
        list(zip(IMAGES, CLASSES, strict=True)),
        [{"image": Image.fromarray(x), "label": y} for x, y in zip(IMAGES, CLASSES, strict=True)],
        TensorDataset(torch.from_numpy(IMAGES), torch.from_numpy(CLASSES)),
        DataLoader(list(zip(IMAGES, CLASSES, strict=True)), batch_size=4, shuffle=True),
    ],
    ids=lambda source: type(source).__name__,
)
def test_examples_and_labels_are_read_from_containers(source):
    assert_reads_images(source)


def test_list_of_two_arrays_is_two_examples():
    assert np.array_equal(read_array(list(IMAGES[:2]), "test").values, IMAGES[:2])


@pytest.mark.parametrize("convert", [str, Path])
def test_file_list_has_one_example_per_file(tmp_path, convert):
    write_image_directory(tmp_path, IMAGES, ["a"] * 6)
    for index, image in enumerate(IMAGES):
        np.save(tmp_path / "a" / f"{index}.npy", image)
    for pattern in "a/*.npy", "a/*.png":
        assert_reads_images([convert(path) for path in sorted(tmp_path.glob(pattern))], None)


def test_model_keeps_the_palette_of_its_training_images():
    image = Image.fromarray(np.eye(4, dtype=np.uint8)).convert("P")
    image.putpalette([9, 8, 7, 200, 0, 0])
    codec, _ = fit_codec([image, image], Settings(process="uniform"))
    assert codec.palette[:8] == (9, 8, 7, 255, 200, 0, 0, 255)


def test_file_names_are_modeled_only_on_request(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    names = [str(tmp_path / "a.txt")]
    with pytest.raises(InputError, match=r"only \.npy files"):
        fit_codec(names, Settings())
    with pytest.raises(InputError, match="does not exist"):
        fit_codec([str(tmp_path / "missing.npy")], Settings())
    assert isinstance(fit_codec(names, Settings(kind="lines"))[0], TextCodec)


def test_dict_of_columns_is_a_table():
    columns = {"x": np.arange(40) % 7 / 2, "y": ["a", "b"] * 20}
    assert isinstance(fit_codec(columns, Settings())[0], TableCodec)


def test_hugging_face_image_parquet_gives_images_and_class_names(tmp_path):
    cells = []
    for image in IMAGES:
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "png")
        cells.append({"bytes": buffer.getvalue(), "path": "a.png"})
    features = {"label": {"names": ["dark", "light"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"img": cells, "label": CLASSES}, metadata=metadata)
    parquet.write_table(table, tmp_path / "a.parquet")
    assert_reads_images(tmp_path / "a.parquet", ("dark", "light") * 3)
    parquet.write_table(table.append_column("mask", table["img"]), tmp_path / "b.parquet")
    with pytest.raises(InputError, match="mask"):
        fit_codec(tmp_path / "b.parquet", Settings())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ((IMAGES, IMAGES), "stack them as channels"),
        ((IMAGES, CLASSES, CLASSES), r"\(examples, labels\)"),
        ((IMAGES, CLASSES / 3), "pass it as `condition`"),
        (list(zip(IMAGES, IMAGES, strict=True)), "stack them as channels"),
        ({"image": IMAGES, "mask": IMAGES}, r"\['mask'\] beside 'image'"),
        ({"image": ["a.png"] * 6, "label": CLASSES}, "`labels`"),
        ({"left": IMAGES, "right": IMAGES}, 'Name the examples "data"'),
        ({"image": IMAGES, "label": [0, 1, None, 0, 1, 0]}, "Example 2 has no label"),
        ([IMAGES[0], IMAGES[1, :4]], r"Example 1 has shape \(4, 8\)"),
        (DataLoader(IMAGES, sampler=[0, 1]), "own sampler"),
        (np.ma.masked_equal(IMAGES, IMAGES[0, 0, 0]), "masked entries, first in example 0"),
        ([], "no examples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lossy_source_is_rejected(source, cause):
    with pytest.raises(InputError, match=cause):
        fit_codec(source, Settings())


def test_archive_with_masks_is_rejected_for_a_new_run_only(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", images=IMAGES, masks=IMAGES > 100)
    with pytest.raises(InputError, match=r"\['masks'\] beside 'images'"):
        fit_codec(tmp_path / "a.npz", Settings())
    assert np.array_equal(read_array(tmp_path / "a.npz", "train").values, IMAGES)
    assert "masks" in capsys.readouterr().err


def test_validation_split_needs_an_example_array(tmp_path):
    np.savez(tmp_path / "a.npz", x=IMAGES, val_loss=[1.0])
    assert find_validation_split(tmp_path / "a.npz") is None
    source = {"x_train": IMAGES, "y_train": CLASSES, "x_val": IMAGES[:2]}
    held_out = read_array(find_validation_split(source), "valid")
    assert len(held_out) == 2 and held_out.labels is None


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float32"])
def test_masked_entries_are_gaps(dtype):
    max_value = 255 if dtype in ("uint8", "float32") else 2**31 - 1
    masked = np.ma.array([[max_value, 7]], dtype, mask=[[False, True]])
    for source in masked, list(masked):
        values = read_array(source, "test", allow_gaps=True).values
        assert type(values) is np.ndarray
        np.testing.assert_array_equal(values, [[max_value, np.nan]])


def test_fill_replaces_masked_entries_and_score_rejects_them():
    model = backdrift.train(make_vectors(), steps=1)
    masked = np.ma.masked_equal([[1e4, -999]], -999)
    filled = model.fill(masked, seed=0, steps=2)
    assert filled[0, 0] == 1e4 and abs(filled[0, 1]) < 0.01
    with pytest.raises(InputError, match="masked entries"):
        model.score(masked)
    assert (
        model.score(np.ma.array(make_vectors(2))).bits_per_dim
        == model.score(make_vectors(2)).bits_per_dim
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.csv", r"not an \.npy or \.npz file"),
        ("empty.npy", r"not an \.npy or \.npz file"),
        ("objects.npy", "dtype object"),
        ("objects.npz", "'labels' in .* has dtype object"),
        ("truncated.npz", "Cannot read"),
    ],
)
def test_unreadable_file_error_does_not_mention_pickle(tmp_path, name, cause):
    pd.DataFrame(make_vectors(5)).to_csv(tmp_path / "a.csv")
    (tmp_path / "empty.npy").touch()
    np.save(tmp_path / "objects.npy", IMAGES.astype(object))
    np.savez(tmp_path / "objects.npz", images=IMAGES, labels=CLASSES.astype(object))
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "objects.npz").read_bytes()[:200])
    with pytest.raises(InputError, match=cause) as error:
        fit_codec(tmp_path / name, Settings(kind="array"))
    assert "pickle" not in str(error.value).replace(str(tmp_path), "")


def test_archive_rewritten_with_equal_size_and_timestamps_is_read_again(tmp_path, monkeypatch):
    path = tmp_path / "a.npz"
    np.savez(path, images=IMAGES)
    status = path.stat()
    get_status = Path.stat
    monkeypatch.setattr(
        Path,
        "stat",
        lambda self, **options: status if self == path else get_status(self, **options),
    )
    monkeypatch.setattr(cache, "MAX_IN_MEMORY_BYTES", 100)
    assert np.array_equal(read_array(path, "train").values, IMAGES)
    np.savez(path, images=IMAGES + 1)
    assert np.array_equal(read_array(path, "train").values, IMAGES + 1)
