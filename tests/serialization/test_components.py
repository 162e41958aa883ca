import json
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backdrift import InputError
from backdrift.serialization.components import (
    Component,
    ComponentConfig,
    deserialize_config,
    register_components,
    serialize_config,
)


@dataclass(frozen=True)
class Box:
    contents: object


register_components(
    Component("test_box", Box, stored_keys={"contents": "content"}),
    Component("test_linear", torch.nn.Linear),
)

KEYS = st.sampled_from(["type", "tensor", "items", "mapping", "other"])
CONFIGS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | KEYS,
    lambda inner: st.tuples(inner, inner) | st.dictionaries(KEYS, inner) | st.builds(Box, inner),
)


def round_trip(config):
    tensors = {}
    return deserialize_config(json.loads(json.dumps(serialize_config(config, tensors))), tensors)


@given(CONFIGS)
def test_round_trip_preserves_any_config(config):
    assert round_trip(config) == config


def test_json_holds_tags_and_stored_keys_but_no_python_name():
    tensors = {}
    serialized = serialize_config(Box(torch.ones(2)), tensors)
    assert serialized == {"type": "test_box", "content": {"tensor": "constant:/content"}}
    assert tensors["constant:/content"].tolist() == [1, 1]


def test_module_is_built_only_on_request():
    config = round_trip(Box(ComponentConfig(torch.nn.Linear, in_features=2, out_features=3)))
    assert config.contents.build().weight.shape == (3, 2)


def test_unknown_tag_is_refused():
    with pytest.raises(InputError, match="Unknown component 'Box'"):
        deserialize_config({"type": "Box", "content": 1}, {})


def test_tag_cannot_be_registered_twice():
    with pytest.raises(InputError, match="already registered"):
        register_components(Component("test_box", dict))
