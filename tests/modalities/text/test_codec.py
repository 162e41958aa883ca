import pytest
from hypothesis import given
from hypothesis import strategies as st

from backdrift import InputError
from backdrift.data.conditions import ConditionCodec
from backdrift.modalities.text.modality import TextModality
from backdrift.settings import Settings


def fit_modality(strings, kind, window=None):
    return TextModality.fit(strings, Settings(kind=kind, window=window), None)


@given(st.lists(st.text(min_size=1), min_size=1))
def test_strings_round_trip(strings):
    modality, dataset = fit_modality(strings, "lines")
    x = modality.codec.encode(dataset.values)
    assert modality.codec.decode(x) == strings
    assert modality.codec.count_dimensions(x).tolist() == [len(string) for string in strings]


@given(st.text(min_size=1, max_size=300), st.integers(1, 50))
def test_windows_cover_running_text_once(text, window):
    modality, dataset = fit_modality([text], "text", window)
    assert "".join(modality.codec.decode(modality.codec.encode(dataset.values))) == text


def test_length_probabilities_sum_to_one():
    modality, dataset = fit_modality(["a", "aaa", "aaa", "aaaa"], "lines")
    codec = modality.finalize_codec(dataset, ConditionCodec())
    rows = modality.read(["a" * length for length in range(1, codec.length + 1)]).values
    nll = codec.compute_encoding_cost(rows, codec.encode(rows))
    assert (-nll).exp().sum() == pytest.approx(1)


def test_unknown_symbol_is_named():
    modality, _ = fit_modality(["ab"], "lines")
    with pytest.raises(InputError, match="no symbol for 'z', which occurs in 'azy'"):
        modality.read(["ab", "azy"])
