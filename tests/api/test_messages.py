import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import SMALL_UNET, make_shaded_images, make_vectors, write_image_directory

import backdrift
from backdrift import InputError
from backdrift.runtime.escaping import escape_control_characters

CLEAR_SCREEN = "\x1b[2J"


@given(st.text())
def test_escaping_leaves_no_control_character_and_keeps_printable_text(text):
    escaped = escape_control_characters(text)
    assert not any(ord(c) < 32 or 127 <= ord(c) < 160 for c in escaped if c not in "\t\n")
    assert escaped == text or not text.isprintable()


def test_escape_in_a_directory_name_stays_text(cli, tmp_path):
    data = write_image_directory(
        tmp_path / "data", make_shaded_images(8)[0], [CLEAR_SCREEN, "plain"] * 4
    )
    run = tmp_path / "run"
    backdrift.train(data, run, steps=1, network_size=SMALL_UNET)
    unknown_label = "sample", run, "--label", "other", "--out", tmp_path / "a.png"
    for arguments in (("info", run), ("score", run, data), unknown_label):
        output = "".join(cli(*arguments)[1:])
        assert "\x1b" not in output and r"\x1b[2J" in output


def test_escape_in_a_column_name_stays_text(capsys):
    backdrift.train(pd.DataFrame({CLEAR_SCREEN: list("ab") * 20}), steps=1)
    output = capsys.readouterr().err
    assert "\x1b" not in output and r"\x1b[2J" in output


def test_endless_generator_is_refused():
    with pytest.raises(InputError, match="IterableDataset"):
        backdrift.train(itertools.repeat((np.zeros((64, 64)), "label")))


@pytest.mark.parametrize("value", ['"32"', "32.5", "0", "-4", "[32]", "true", "1_000_000_000"])
def test_invalid_network_size_is_named(tmp_path, value):
    (tmp_path / "settings.toml").write_text(f"[network_size]\nwidth = {value}")
    with pytest.raises(InputError, match=r"network_size\.width = "):
        backdrift.train(make_vectors(), config=tmp_path / "settings.toml", steps=1)


def test_option_of_another_sampler_is_refused():
    model = backdrift.train(make_vectors(), steps=1)
    with pytest.raises(InputError, match="`particles=3` does not apply"):
        model.sample(1, sampler="ddim", particles=3)
    with pytest.raises(InputError, match="`resamples=2` does not apply"):
        model.sample(1, resamples=2)
