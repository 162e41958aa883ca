"""Record a transformers tokenizer's config, and write the tokenizer's files again."""

import json
import tempfile
from pathlib import Path

from backdrift.data.hub import JsonObject, LibraryObject, read_json
from backdrift.data.text.vocabulary import ESM_TOKENIZER_CLASS, Tokens
from backdrift.modalities.text.codec import TextCodec

_CONFIG_NAME = "tokenizer_config.json"
BOUNDARY_TOKEN_COUNT = 2
"""The start and end tokens, which a model's length includes and a codec's does not."""


def serialize_tokenizer_config(tokenizer: LibraryObject) -> str:
    """Return the JSON that a tokenizer saves as tokenizer_config.json, without local paths."""
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        config, _ = read_json(Path(directory), _CONFIG_NAME)
    return json.dumps(
        {
            key: value
            for key, value in config.items()
            if not key.endswith(("_file", "_path", "_dir"))
        }
    )


def export_tokenizer(
    directory: Path, codec: TextCodec, role_ids: dict[str, int], config: str | None
) -> None:
    """Write the files that `AutoTokenizer.from_pretrained` opens.

    Args:
        directory: An existing directory.
        codec: Holds the tokenizer's definition.
        role_ids: The id of each special token, by its role, such as "mask".
        config: The result of `serialize_tokenizer_config`. If a run has none, it is derived from
            `codec` and `role_ids`.
    """
    vocabulary = codec.vocabulary
    assert isinstance(vocabulary, Tokens)
    if config is None:
        config = json.dumps(_derive_config(vocabulary, role_ids, codec.max_length))
    if json.loads(config).get("tokenizer_class") == ESM_TOKENIZER_CLASS:
        tokens = map(vocabulary.tokenizer.id_to_token, range(len(vocabulary)))
        (directory / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    else:
        (directory / "tokenizer.json").write_text(vocabulary.definition, encoding="utf-8")
    (directory / _CONFIG_NAME).write_text(config, encoding="utf-8")


def _derive_config(
    vocabulary: Tokens, role_ids: dict[str, int], max_length: int | None
) -> JsonObject:
    get_token = vocabulary.tokenizer.id_to_token
    config = {f"{role}_token": get_token(index) for role, index in role_ids.items()}
    config["tokenizer_class"] = "TokenizersBackend"
    if unknown_token := json.loads(vocabulary.definition)["model"].get("unk_token"):
        config["unk_token"] = unknown_token
    if max_length:
        config["model_max_length"] = max_length + BOUNDARY_TOKEN_COUNT
    return config
