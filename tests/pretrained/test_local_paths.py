import json
import shutil
from pathlib import Path

import pytest
from checkpoints import save_diffusers_unet, save_masked_lm
from toys import make_shaded_images

import backdrift

RUNS = Path(__file__).parents[1] / "fixtures/version-1-resumable/runs"
PRIVATE_NAME = "confidential"


def update_json(path, values, *keys):
    tree = json.loads(path.read_text())
    node = tree
    for key in keys:
        node = node[key]
    node.update(values)
    path.write_text(json.dumps(tree))


def assert_no_private_path(*directories):
    for directory in directories:
        files = [path for path in directory.rglob("*") if path.is_file()]
        assert files
        assert not [path for path in files if PRIVATE_NAME.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("save_checkpoint", "data"),
    [
        (save_diffusers_unet, make_shaded_images(4, (8, 8, 3))[0]),
        (save_masked_lm, ["the cat sat."] * 4),
    ],
)
def test_checkpoint_directory_is_not_written(tmp_path, save_checkpoint, data):
    base = tmp_path / PRIVATE_NAME / "base"
    save_checkpoint(base)
    for path in base.rglob("*config.json"):
        update_json(path, {"_name_or_path": str(base)})
    model = backdrift.load(base)
    model.save(tmp_path / "saved")
    model.export(tmp_path / "exported")
    backdrift.train(data, tmp_path / "run", base=base, steps=1).export(tmp_path / "tuned")
    assert_no_private_path(*(tmp_path / name for name in ("saved", "exported", "run", "tuned")))


def test_paths_in_an_existing_run_are_not_copied(tmp_path):
    run = shutil.copytree(RUNS / "tuned-diffusers", tmp_path / "run")
    path = str(tmp_path / PRIVATE_NAME / "base")
    update_json(run / "config.json", {"_name_or_path": path}, "network", "config")
    scheduler = {"_name_or_path": path, "steps_offset": 1}
    update_json(run / "config.json", scheduler, "network", "scheduler")
    update_json(run / "config.json", {"tokenizer": path, "embeddings": path}, "settings")
    model = backdrift.load(run)
    model.save(tmp_path / "saved")
    model.export(tmp_path / "exported")
    assert_no_private_path(tmp_path / "saved", tmp_path / "exported")
    exported = json.loads((tmp_path / "exported/scheduler/scheduler_config.json").read_text())
    assert exported["steps_offset"] == 0
