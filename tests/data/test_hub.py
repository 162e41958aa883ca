"""Loading by name, against a mock of the hub's client that serves local directories."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import pytest
import torch
from checkpoints import save_diffusers_unet, save_masked_lm

import backdrift
from backdrift import InputError

RUN = Path(__file__).parents[1] / "fixtures/version-1-resumable/runs/vectors"


class MockHub:
    def __init__(self, root):
        self.root = root
        self.requests = []
        self.downloaded_names = set()

    def get_repository(self, name, revision="main"):
        return self.root / "remote" / name / revision

    def snapshot_download(self, name, *, revision, allow_patterns):
        self.requests.append((name, revision))
        source = self.get_repository(name, revision or "main")
        if not source.exists():
            raise OSError("Repository or revision not found.")
        snapshot = self.root / "cache" / name / (revision or "main")
        for path in filter(Path.is_file, source.rglob("*")):
            relative = path.relative_to(source)
            if any(fnmatch(relative.as_posix(), pattern) for pattern in allow_patterns):
                (snapshot / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, snapshot / relative)
                self.downloaded_names.add(path.name)
        return str(snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock = MockHub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.snapshot_download)
    monkeypatch.chdir(tmp_path)
    return mock


def save_weights(model, directory, variant, is_sharded):
    for path in directory.glob("*.safetensors"):
        path.unlink()
    model.to(torch.float16 if variant else torch.float32)
    model.save_pretrained(directory, variant=variant, max_shard_size="8KB" if is_sharded else "1GB")
    assert (len(list(directory.glob("*.safetensors"))) > 1) == is_sharded
    return model.float().state_dict()


@pytest.mark.parametrize(("variant", "is_sharded"), [(None, True), ("fp16", False), ("fp16", True)])
def test_sharded_and_fp16_weights_load_by_name_and_directory(hub, variant, is_sharded):
    directory = hub.get_repository("owner/unet")
    expected = save_weights(save_diffusers_unet(directory), directory / "unet", variant, is_sharded)
    for name in ("owner/unet", directory):
        actual = backdrift.load(name, device="cpu").network.unet.state_dict()
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)

    directory = hub.get_repository("owner/bert")
    expected = save_weights(save_masked_lm(directory), directory, variant, is_sharded)
    actual = backdrift.load("owner/bert", device="cpu").network.model.state_dict()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_only_full_precision_is_downloaded_when_both_variants_exist(hub):
    directory = hub.get_repository("owner/unet")
    save_diffusers_unet(directory).half().save_pretrained(directory / "unet", variant="fp16")
    backdrift.load("owner/unet")
    weights = {name for name in hub.downloaded_names if name.endswith(".safetensors")}
    assert weights == {"diffusion_pytorch_model.safetensors"}


@pytest.mark.parametrize("shard", ["weights.bin", "../weights.safetensors"])
def test_index_may_list_only_sibling_safetensors(tmp_path, shard):
    save_diffusers_unet(tmp_path)
    index = tmp_path / "unet/diffusion_pytorch_model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"conv_in.weight": shard}}))
    with pytest.raises(InputError, match="not a safetensors file"):
        backdrift.load(tmp_path)


def test_revision_applies_to_every_download(hub):
    save_diffusers_unet(hub.get_repository("owner/unet"))
    save_diffusers_unet(hub.get_repository("owner/unet", "refs/pr/1"), prediction_type="sample")
    assert backdrift.load("owner/unet@refs/pr/1").process.predict == "x0"
    assert set(hub.requests) == {("owner/unet", "refs/pr/1")}
    with pytest.raises(InputError, match=r"owner/unet@v9 does not exist.*revision not found"):
        backdrift.load("owner/unet@v9")


def test_directory_with_at_sign_is_not_a_revision(hub):
    save_diffusers_unet(Path("owner/unet@v1"))
    assert backdrift.load("owner/unet@v1").process.predict == "eps"
    assert not hub.requests


def test_directory_named_like_the_owner_does_not_hide_the_model(hub):
    save_diffusers_unet(hub.get_repository("owner/unet"))
    save_diffusers_unet(Path("owner/other"), prediction_type="sample")
    assert backdrift.load("owner/unet").process.predict == "eps"


def test_mistyped_run_name_is_not_sent_to_the_hub(hub):
    shutil.copytree(RUN, "runs/vectors")
    for name in ("runs/vector", "./missing", "a/b/c"):
        with pytest.raises(InputError, match="does not exist"):
            backdrift.load(name)
    assert not hub.requests
    shutil.copytree(RUN, hub.get_repository("runs/vector"))
    assert backdrift.load("runs/vector@main").sample(1, steps=1).shape == (1, 2)
