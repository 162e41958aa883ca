"""Convert configs to JSON and back. Only registered components can be named."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Final

from torch import Tensor

from backdrift.runtime.errors import require, require_choice

type Json = Mapping[str, Json] | list[Json] | str | int | float | bool | None

CONSTANT_PREFIX = "constant:"
"""Starts the name of each tensor that belongs to a config rather than to a network."""

_MAPPING_TAG = "mapping"
_RESERVED_KEYS = frozenset({"type", "tensor"})


@dataclass(frozen=True)
class Component:
    """A class that a config may name.

    Attributes:
        tag: Its `type` in JSON, which never changes.
        stored_keys: The JSON key of each constructor parameter whose name differs from it. A
            renamed parameter gets an entry here, so that the format does not change.
    """

    tag: str
    constructor: type
    stored_keys: Mapping[str, str] = field(default_factory=dict)


_components_by_tag: dict[str, Component] = {}
_components_by_class: dict[type, Component] = {}


def register_components(*components: Component) -> None:
    """Allow configs to name these components."""
    for component in components:
        registered = _components_by_tag.setdefault(component.tag, component)
        require(registered == component, f"The tag {component.tag!r} is already registered.")
        _components_by_class[component.constructor] = component


def list_components() -> list[Component]:
    """Return every registered component."""
    return list(_components_by_tag.values())


def get_tag(constructor: type) -> str:
    """Return the tag under which a class is registered."""
    return _components_by_class[constructor].tag


class ComponentConfig[Product]:
    """A deferred constructor call, such as a network's. A dataclass is its own config.

    Args:
        constructor: A registered class.
        arguments: Plain values, tensors, registered dataclasses or other configs.
    """

    def __init__(self, constructor: type[Product], /, **arguments: object) -> None:
        self.constructor: Final = constructor
        self.arguments = frozendict(arguments)

    def build(self) -> Product:
        """Call the constructor, after those of any nested configs."""
        return self.constructor(**{name: build(value) for name, value in self.arguments.items()})


def build[Product](value: Product | ComponentConfig[Product]) -> Product:
    """Return the product of a `ComponentConfig`, or any other value as it is."""
    return value.build() if isinstance(value, ComponentConfig) else value


def serialize_config(value: object, tensors: dict[str, Tensor], path: str = "") -> Json:
    """Return a config as JSON values.

    Args:
        value: The config, or a part of it.
        tensors: Receives each tensor, under a name that holds its path.
        path: The keys that lead to `value`, each after a slash.
    """

    def serialize_items(items: Mapping[str, object]) -> dict[str, Json]:
        return {
            key: serialize_config(item, tensors, f"{path}/{key}") for key, item in items.items()
        }

    def serialize_call(constructor: type, arguments: Mapping[str, object]) -> Json:
        component = _components_by_class[constructor]
        stored = {component.stored_keys.get(name, name): item for name, item in arguments.items()}
        return {"type": component.tag, **serialize_items(stored)}

    match value:
        case str() | int() | float() | None:
            return value
        case Tensor():
            tensors[CONSTANT_PREFIX + path] = value
            return {"tensor": CONSTANT_PREFIX + path}
        case list() | tuple():
            return [serialize_config(item, tensors, f"{path}/{i}") for i, item in enumerate(value)]
        case Mapping() if _RESERVED_KEYS.isdisjoint(value):
            return serialize_items(value)
        case Mapping():  # A user's column may be named "type".
            return {"type": _MAPPING_TAG, "items": serialize_items(value)}
        case ComponentConfig():
            return serialize_call(value.constructor, value.arguments)
        case _ if is_dataclass(value):
            return serialize_call(
                type(value), {f.name: getattr(value, f.name) for f in fields(value)}
            )
    raise TypeError(f"A config cannot hold the {type(value).__name__} at {path}.")


def deserialize_config(value: Json, tensors: Mapping[str, Tensor]) -> object:
    """Invert `serialize_config`. Lists become tuples."""

    def deserialize_items(items: Mapping[str, Json]) -> dict[str, object]:
        return {key: deserialize_config(item, tensors) for key, item in items.items()}

    match value:
        case list():
            return tuple(deserialize_config(item, tensors) for item in value)
        case {"tensor": str(name)}:
            return tensors[name]
        case {"type": tag, "items": dict(items)} if tag == _MAPPING_TAG:
            return deserialize_items(items)
        case dict({"type": tag}):
            require_choice("component", tag, _components_by_tag)
            component = _components_by_tag[str(tag)]
            names = {key: name for name, key in component.stored_keys.items()}
            arguments = {
                names.get(k, k): item for k, item in deserialize_items(value).items() if k != "type"
            }
            if is_dataclass(component.constructor):
                return component.constructor(**arguments)
            return ComponentConfig(component.constructor, **arguments)
        case dict():
            return deserialize_items(value)
    return value


def compute_digest(config: Json, tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of a serialized config, followed by its tensors in order of name."""
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
