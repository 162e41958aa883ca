"""With tiny thresholds, small data takes the paths that data larger than memory does."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from toys import SMALL_TRANSFORMER, SMALL_UNET, fit_codec, make_shaded_images, write_image_directory

import backdrift
from backdrift.data import cache
from backdrift.data.images import image_files
from backdrift.data.tables import table_files
from backdrift.settings import Settings

TABLE = pd.DataFrame({"id": range(300), "x": np.arange(300) % 47 / 2, "c": list("abc") * 100})


@pytest.fixture
def sources(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", images=make_shaded_images()[0])
    (tmp_path / "a.txt").write_text("some lines\nof text\n" * 30_000)
    (tmp_path / "a.fa").write_text(">a\nMKV\n>b\nMK\n" * 200)
    TABLE.to_csv(tmp_path / "a.csv", index=False)
    TABLE.to_parquet(tmp_path / "a.parquet")
    return [*tmp_path.iterdir(), write_image_directory(tmp_path / "images", *make_shaded_images())]


def test_data_on_disk_equals_data_in_memory(sources, monkeypatch):
    expected = [fit_codec(source, Settings())[1] for source in sources]
    monkeypatch.setattr(cache, "MAX_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(table_files, "PART_CELLS", 100)
    for source, in_memory in zip(sources, expected, strict=True):
        mapped = fit_codec(source, Settings())[1]
        assert not mapped.values.flags.writeable
        assert mapped.compute_fingerprint() == in_memory.compute_fingerprint()


def test_images_are_decoded_once_and_again_when_one_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_IN_MEMORY_BYTES", 100)
    directory = write_image_directory(tmp_path, *make_shaded_images(4))
    read_raster = Mock(wraps=image_files.read_raster)
    monkeypatch.setattr(image_files, "read_raster", read_raster)
    for _ in range(2):
        image_files.read_training_images(directory)
    assert read_raster.call_count == 4
    Image.new("L", (8, 8), 7).save(directory / "dark" / "0.png")
    assert (image_files.read_training_images(directory)[0].values[0] == 7).all()


def test_subsample_of_sorted_table_spans_all_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "PART_CELLS", 30)
    TABLE.to_csv(tmp_path / "a.csv", index=False)
    ids = table_files.read_table(tmp_path / "a.csv", 300).cells["id"].astype(int)
    assert 70 <= len(ids) <= 100 and ids.mean() == pytest.approx(150, abs=30)


@pytest.mark.parametrize(
    ("data", "settings", "suffix", "read"),
    [
        (
            make_shaded_images()[0],
            {"labels": make_shaded_images()[1], "network_size": SMALL_UNET},
            ".npy",
            np.load,
        ),
        (["ab", "cde"], {"network_size": SMALL_TRANSFORMER}, ".txt", lambda p: p.read_text()),
        (TABLE, {}, ".csv", pd.read_csv),
        (TABLE, {}, ".parquet", pd.read_parquet),
    ],
)
def test_streamed_samples_equal_those_drawn_at_once(tmp_path, data, settings, suffix, read):
    model = backdrift.train(data, steps=2, **settings)
    batch_path = tmp_path / f"batch{suffix}"
    stream_path = tmp_path / f"stream{suffix}"
    model.write(model.sample(7, seed=0), batch_path)
    model.sample_to(stream_path, 7, seed=0, part_size=3)
    assert np.array_equal(read(batch_path), read(stream_path))
