"""Output never destroys a file that it does not replace, and is never seen half written."""

import json
import os
import shutil
import signal
import stat
from pathlib import Path

import checkpoints
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toys import SMALL_UNET, make_shaded_images, make_vectors

import backdrift
from backdrift import InputError
from backdrift.data import cache
from backdrift.evaluation.report import Report
from backdrift.serialization.output import write_atomically

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def write_tree(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for index, image in enumerate(make_shaded_images(24)[0]):
        Image.fromarray(image).save(directory / f"{index:05}.png")
    return directory


@pytest.fixture(scope="module")
def model(photos, tmp_path_factory):
    return backdrift.train(photos, tmp_path_factory.mktemp("run"), steps=2, network_size=SMALL_UNET)


trees = st.dictionaries(st.sampled_from(["a", "b.png", "c/d", "c/e/f"]), st.binary(max_size=3))


@given(old=trees, new=trees, fails=st.booleans())
def test_directory_is_merged_whole_or_left_unchanged(tmp_path_factory, old, new, fails):
    parent = tmp_path_factory.mktemp("parent")
    write_tree(parent / "out", old)
    try:
        with write_atomically(parent / "out", is_directory=True) as temporary_path:
            write_tree(temporary_path, new)
            if fails:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        new = {}
    assert read_tree(parent) == {f"out/{name}": content for name, content in (old | new).items()}


def test_signal_during_commit_is_delivered_after_the_last_rename(tmp_path, monkeypatch, request):
    # A background job starts with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    write_tree(tmp_path, {"a": b"old", "b": b"old"})
    replace = Path.replace

    def replace_and_interrupt(source, destination):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path, is_directory=True) as staged:
        write_tree(staged, {"a": b"new", "b": b"new"})
    assert read_tree(tmp_path) == {"a": b"new", "b": b"new"}


def test_concurrent_writers_do_not_share_a_temporary_file(tmp_path):
    path = tmp_path / "rows.csv"
    with write_atomically(path) as first, first.open("w") as file:
        file.write("first ")
        with write_atomically(path) as second:
            second.write_text("second job")
        assert path.read_text() == "second job"
        file.write("job")
    assert read_tree(tmp_path) == {"rows.csv": b"first job"}


def test_file_that_appears_during_a_write_is_not_overwritten(tmp_path):
    path = tmp_path / "rows.csv"
    with pytest.raises(InputError, match="exists"), write_atomically(path, overwrite=False) as new:
        new.write_text("late")
        path.write_text("early")
    assert read_tree(tmp_path) == {"rows.csv": b"early"}


@posix_only
def test_replacement_keeps_permissions_and_symbolic_links(tmp_path):
    (tmp_path / "target").touch(0o640)
    (tmp_path / "link").symlink_to("target")
    with write_atomically(tmp_path / "link") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "new"
    assert get_mode(tmp_path / "target") == 0o640


@posix_only
@pytest.mark.parametrize("output_name", ["private.npy", "other.npy"])
def test_fill_of_a_private_file_is_private(cli, model, tmp_path, output_name):
    source = tmp_path / "private.npy"
    np.save(source, np.where(np.eye(8), np.nan, 40.0))
    source.chmod(0o600)
    assert (
        cli("fill", model.directory, source, "--out", tmp_path / output_name, "--overwrite")[0] == 0
    )
    assert get_mode(tmp_path / output_name) == 0o600


def test_overwrite_deletes_nothing_that_it_does_not_replace(model, tmp_path):
    before = {f"{index:05}.png": b"mine" for index in range(4)}
    write_tree(tmp_path, before)
    model.sample_to(tmp_path, 2, overwrite=True, steps=2)
    after = read_tree(tmp_path)
    assert [after[name] == b"mine" for name in before] == [False, False, True, True]


def test_interrupted_sampling_leaves_the_directory_unchanged(model, tmp_path):
    model.sample_to(tmp_path, 4, seed=0, steps=2)
    before, call_count = read_tree(tmp_path), iter(range(99))

    def interrupt_second_part(x, time, labels):
        if next(call_count) == 2:
            raise KeyboardInterrupt
        return x.sum((1, 2, 3))

    with pytest.raises(KeyboardInterrupt):
        model.sample_to(tmp_path, 4, True, part_size=2, steps=2, classifier=interrupt_second_part)
    assert read_tree(tmp_path) == before


def test_training_data_is_refused_as_an_output(cli, model, photos, tmp_path):
    before = read_tree(photos)
    moved = shutil.copytree(photos, tmp_path / "moved")
    for output in (photos, photos / "00003.png", moved):
        status, _, message = cli("sample", model.directory, "-n", 2, "--out", output, "--overwrite")
        assert status == 2 and "training data" in message
    assert read_tree(photos) == read_tree(moved) == before
    assert str(photos) not in (model.directory / "config.json").read_text()


def test_output_inside_or_around_any_training_data_is_refused(model, photos, tmp_path):
    paths = sorted(shutil.copytree(photos, tmp_path / "listed").iterdir())[:20]
    tuned = backdrift.train(paths, base=model, steps=1)
    for output in (photos / "samples", photos.parent, photos, paths[0], paths[0].parent):
        with pytest.raises(InputError, match="training data"):
            tuned.check_output(output, overwrite=True)
    tuned.check_output(tmp_path / "other")


def test_failed_report_keeps_the_old_one(model, photos, tmp_path, monkeypatch):
    (tmp_path / "report.html").write_text("old")
    monkeypatch.setattr(Report, "html", lambda self: "text that UTF-8 cannot encode: \ud800")
    with pytest.raises(UnicodeError):
        model.evaluate(photos, out=tmp_path / "report.html", overwrite=True, features="pixels")
    assert read_tree(tmp_path) == {"report.html": b"old"}


def test_failed_export_does_not_block_the_retry(tmp_path, tmp_path_factory, monkeypatch):
    source = tmp_path_factory.mktemp("checkpoint")
    checkpoints.save_diffusers_unet(source)
    model = backdrift.load(source)

    def export_half(directory, codec):
        (directory / "half").touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(model.network, "export", export_half)
    with pytest.raises(OSError, match="No space"):
        model.export(tmp_path / "pipeline")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"format_version": 1},
        {"format_version": 1, "network": "resnet", "process": "train", "codec": "h264"},
        {"format_version": 1, "generator": "another tool"},
        ["format_version"],
    ],
)
def test_foreign_directory_is_not_a_run(tmp_path, config, overwrite):
    contents = {"config.json": json.dumps(config).encode(), "checkpoints/a": b"1", "logs/b": b"2"}
    write_tree(tmp_path, contents)
    with pytest.raises(InputError, match="is not a run"):
        backdrift.train(make_vectors(), tmp_path, steps=1, overwrite=overwrite)
    assert read_tree(tmp_path) == contents


def test_training_preserves_user_files_in_run(tmp_path):
    backdrift.train(make_vectors(), tmp_path, steps=3)
    names = "checkpoints/step-best.safetensors", "checkpoints/.notes", "logs/a", "previews/b.png"
    contents = dict.fromkeys(names, b"mine")
    write_tree(tmp_path, contents)
    backdrift.train(make_vectors(), tmp_path, steps=2, overwrite=True)
    after = read_tree(tmp_path)
    assert contents.items() <= after.items()
    assert "checkpoints/step-000000003.safetensors" not in after


def test_training_does_not_replace_the_model_that_it_needs(model, photos):
    with pytest.raises(InputError, match="directory of `base`"):
        backdrift.train(photos, model.directory, base=model.directory, overwrite=True)
    with pytest.raises(InputError, match="directory of `model`"):
        backdrift.train_classifier(model, photos, model.directory, overwrite=True)


def test_cache_rewrites_a_truncated_file_and_keeps_foreign_files(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKDRIFT_CACHE", str(tmp_path))
    write_tree(tmp_path, {"data/firmware.bin": b"mine"})
    for index in range(6):
        path = cache.get_or_create_file(f"{index:032}", lambda path: path.write_bytes(b"12345678"))
    path.write_bytes(b"1234")
    assert (
        cache.get_or_create_file(f"{5:032}", lambda p: p.write_bytes(b"12345678")).read_bytes()
        == b"12345678"
    )
    assert len(list(tmp_path.glob("data/*.bin"))) == 1 + cache.MAX_CACHED_FILES
    assert (tmp_path / "data" / "firmware.bin").read_bytes() == b"mine"


def test_cache_key_follows_the_modification_time_when_ctime_is_constant(tmp_path, monkeypatch):
    class WindowsStatus:
        st_ino = st_size = st_ctime_ns = st_mtime_ns = 1

    monkeypatch.setattr(Path, "stat", lambda self: WindowsStatus)
    key = cache.compute_cache_key(["a.npz"], "images")
    WindowsStatus.st_mtime_ns = 2
    assert cache.compute_cache_key(["a.npz"], "images") != key
