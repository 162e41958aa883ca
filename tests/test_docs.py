"""Run the examples and the code in the docs, on toy data and with two training steps."""

import re
import runpy
import shlex
from pathlib import Path

import checkpoints
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from series_data import make_series, make_stores
from toys import make_shaded_images, write_image_directory

from backdrift.settings import Settings
from backdrift.training.budget import Budget

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED_PAGES = sorted(ROOT.glob("tests/fixtures/version-*-programs/*"))
"""The code blocks and examples of each released manual, which must keep running unchanged."""


def find_code_blocks(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def write_conditional_data():
    images = make_shaded_images(20, (8, 8, 3))[0]
    for name in ("sharp", "small", "captioned"):
        Path(name).mkdir()
        for index, pixels in enumerate(images):
            image = Image.fromarray(pixels).reduce(2 if name == "small" else 1)
            image.save(f"{name}/{index}.png")
    names = [f"{index}.png" for index in range(20)]
    captions = pd.DataFrame({"file_name": names, "text": ["a red seven", "a blue three"] * 10})
    captions.to_csv("captioned/metadata.csv", index=False)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Budget, "compute_progress", lambda self, step, seconds: step / 2)
    for seed, name in enumerate(["photos", "held-out"]):
        write_image_directory(
            tmp_path / name, make_shaded_images(24, (8, 8, 3), seed)[0], ["cats", "dogs"] * 12
        )
    Image.new("RGB", (8, 8), "grey").save("photo.png")
    Image.fromarray(np.eye(8, dtype=bool)).save("mask.png")
    Path("names.txt").write_text("maria\nanna\nmax\n")
    Path("gaps.txt").write_text("m[MASK]x\n")
    Path("wild.fa").write_text(">wild\nHPETLVKVKD\n")
    Path("family.a3m").write_text(">wild\nHPETLVKVKD\n>a\nCA-TLvVKVKE\n>b\nEPETL-KVKD\n")
    Path("mutants.csv").write_text("mutant,fitness\nH1C,-0.4\nH1E:P2A,-0.3\n")
    ages = np.where(np.arange(40) % 9, np.arange(40) // 2 + 20, np.nan)
    pd.DataFrame({"age": ages, "sex": ["Female", "Male"] * 20}).to_csv("people.csv", index=False)
    write_conditional_data()
    series = make_series(100, "h")
    series.assign(load=series.load.mask(series.index % 9 == 5)).to_csv("load.csv", index=False)
    sales = make_stores(6, 30).replace({"shop-0": "north"}).rename(columns={"promotion": "price"})
    sales.assign(price=4 + np.arange(len(sales)) % 7 / 4).to_csv("sales.csv", index=False)
    # A folder takes the place of the Hugging Face model of the same name.
    checkpoints.save_diffusers_unet("google/ddpm-cifar10-32")
    checkpoints.save_masked_lm("distilbert/distilbert-base-uncased")
    checkpoints.save_masked_lm("sentence-transformers/all-MiniLM-L6-v2")
    checkpoints.save_esm("facebook/esm2_t12_35M_UR50D")
    checkpoints.save_vision_model("facebook/dinov2-small")


@pytest.mark.parametrize(
    "page", [*filter(find_code_blocks, PAGES), *RELEASED_PAGES], ids=lambda page: page.name
)
def test_page_code_runs(page, working_directory, cli):
    names = {}
    for language, code in find_code_blocks(page):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("settings.toml").write_text(code)
            assert Settings.parse("settings.toml", {}).model_fields_set
        else:
            for line in code.splitlines():
                status, _, message = cli(*shlex.split(line, comments=True)[1:])
                assert status == 0, message


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_is_short_and_runs(example):
    assert len(example.read_text("utf-8").splitlines()) < 40
    runpy.run_path(str(example))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve_to_named_definitions(page):
    for text, path in re.findall(r"\[([^]]*)\]\(([\w./-]+)[#)]", page.read_text("utf-8")):
        assert (page.parent / path).exists()
        if path.endswith(".py") and text.startswith("`"):
            source = (page.parent / path).read_text("utf-8")
            assert re.search(rf"(def|class) {text.strip('`')}\b", source)
