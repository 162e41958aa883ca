"""Hugging Face masked language models, which are absorbing diffusion models as they stand."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from backdrift.categorical import PAD, Absorbing, CategoricalDiffusion
from backdrift.conditioning import NetworkCondition
from backdrift.data.codec import Codec
from backdrift.data.hub import (
    LibraryObject,
    fetch_files,
    fetch_weights,
    load_transformers_model,
    read_json,
    summarize_error,
)
from backdrift.data.text.vocabulary import Tokens
from backdrift.modalities.text.codec import DEFAULT_WINDOW_LENGTH, MAX_LENGTH, TextCodec
from backdrift.pretrained.adapter import PretrainedNetwork, create_model_config
from backdrift.pretrained.tokenizer_files import (
    BOUNDARY_TOKEN_COUNT,
    export_tokenizer,
    serialize_tokenizer_config,
)
from backdrift.run_config import ModelConfig, NetworkConfig, ProcessConfig
from backdrift.runtime.devices import is_eager_on_cpu
from backdrift.runtime.errors import InputError, import_extra, require
from backdrift.serialization.components import Component, ComponentConfig, register_components
from backdrift.serialization.limits import validate_sizes

_ESM_MODEL_TYPE = "esm"

# The module after which positions no longer interact, so that unselected ones can be dropped.
_LAST_MIXING_MODULES = {
    "distilbert": "transformer.layer.{}.sa_layer_norm",
    _ESM_MODEL_TYPE: "encoder.layer.{}.attention",
} | dict.fromkeys(
    ("bert", "roberta", "xlm-roberta", "camembert", "electra"),
    "encoder.layer.{}.attention.output.LayerNorm",
)

# Vocabulary entries that BERT, RoBERTa and their relatives reserve and never train.
_RESERVED_TOKEN = re.compile(r"\[unused\d+\]|<unused\d+>|madeupword\d+")

# ESM-2 learned runs of these codes for unknown residues, and from many masks draws little else.
# A finite penalty keeps them out of samples, while sequences that hold them can still be scored.
_AMBIGUOUS_RESIDUES = "XBZ"
LOGIT_PENALTY = 15.0

# RoBERTa counts its positions from 2.
_RESERVED_POSITION_COUNT = 2


class _PositionSelector:
    """A forward hook that keeps only the hidden states at the flat `indices`, while they are set.

    It takes indices, not a mask: masking breaks a compiled graph, and torch then drops the hook.
    """

    def __init__(self) -> None:
        self.indices: Tensor | None = None

    def __call__(self, module: nn.Module, inputs: object, hidden: Tensor) -> Tensor:
        if self.indices is None:
            return hidden
        return hidden.flatten(0, 1).index_select(0, self.indices)[None]


def _flatten_attention_mask(
    module: nn.Module, arguments: object, keywords: dict[str, Tensor]
) -> tuple[object, dict[str, Tensor]]:
    """A forward pre-hook for ESM's embeddings, which take a mask of shape (batch, length) only."""
    return arguments, keywords | {"attention_mask": keywords["attention_mask"].flatten(1)}


class MaskedLM(PretrainedNetwork):
    """A masked language model as a Backdrift network, whose mask is the state `symbol_count`.

    Args:
        config: The JSON of the model's own config.
        symbol_count: The size of the tokenizer's vocabulary; the model's may be padded past it.
        role_ids: The ids of the "mask" and "pad" tokens, and of "cls" and "sep" if there are any.
        banned_ids: Tokens that stand for no text, and so get no probability.
        model: A loaded model to wrap, instead of a new one with random weights.
        tokenizer_config: The JSON of the tokenizer's tokenizer_config.json, for `export`.
        penalized_ids: Tokens whose logits are lowered by `LOGIT_PENALTY`.
    """

    timeless = True
    logit_bias: Tensor

    def __init__(
        self,
        config: str,
        symbol_count: int,
        role_ids: dict[str, int],
        banned_ids: list[int],
        model: LibraryObject | None = None,
        tokenizer_config: str | None = None,
        penalized_ids: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.model: LibraryObject = _build_model(config) if model is None else model
        self.symbol_count = symbol_count
        self.role_ids = role_ids
        self.tokenizer_config = tokenizer_config
        self.boundary_widths = (int("cls" in role_ids), int("sep" in role_ids))
        logit_bias = torch.zeros(symbol_count)
        logit_bias[torch.tensor(penalized_ids, dtype=torch.long)] = -LOGIT_PENALTY
        logit_bias[torch.tensor(banned_ids, dtype=torch.long)] = -torch.inf
        self.register_buffer("logit_bias", logit_bias, persistent=False)
        self.selector: _PositionSelector | None = None
        if name_template := _LAST_MIXING_MODULES.get(self.model.config.model_type):
            self.selector = _PositionSelector()
            name = name_template.format(self.model.config.num_hidden_layers - 1)
            self.model.base_model.get_submodule(name).register_forward_hook(self.selector)
        if self.model.config.model_type == _ESM_MODEL_TYPE:
            embeddings = self.model.base_model.embeddings
            embeddings.register_forward_pre_hook(_flatten_attention_mask, with_kwargs=True)

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Map states, shape (batch, length), to logits, shape (batch, length, symbol_count)."""
        logits = self._call_model(x).narrow(1, self.boundary_widths[0], x.shape[1])
        return logits + self.logit_bias

    def logits_at(
        self, x: Tensor, time: Tensor, condition: NetworkCondition | None, where: Tensor
    ) -> Tensor:
        """Return `forward(...)[where]` with less work, shape (where.sum(), symbol_count)."""
        is_selected = pad(where, self.boundary_widths)
        if self.selector is None:
            return self._call_model(x)[is_selected] + self.logit_bias
        self.selector.indices = is_selected.flatten().nonzero()[:, 0]
        try:
            return self._call_model(x)[0] + self.logit_bias
        finally:
            self.selector.indices = None

    def export(self, directory: Path, codec: Codec) -> None:
        """Write a directory that transformers' Auto classes open."""
        assert isinstance(codec, TextCodec)
        export_tokenizer(directory, codec, self.role_ids, self.tokenizer_config)
        self.model.save_pretrained(directory)

    def _call_model(self, x: Tensor) -> Tensor:
        """Return the logits of the rows of `x`, each between its start and end tokens."""
        ids = x.masked_fill(x == self.symbol_count, self.role_ids["mask"])
        ids = pad(ids, self.boundary_widths, value=PAD)
        if "cls" in self.role_ids:
            ids[:, 0].fill_(self.role_ids["cls"])
        if "sep" in self.role_ids:
            ids.scatter_(1, (ids != PAD).sum(1, keepdim=True), self.role_ids["sep"])
        attention_mask = ids != PAD
        ids = ids.masked_fill(~attention_mask, self.role_ids["pad"])
        uses_sdpa = self.selector is not None and self.model.config._attn_implementation == "sdpa"
        if uses_sdpa and not is_eager_on_cpu(ids):
            # transformers reads a two-dimensional mask back, to see whether it has padding.
            attention_mask = attention_mask[:, None, None]
        else:
            attention_mask = attention_mask.long()
        logits: Tensor = self.model(input_ids=ids, attention_mask=attention_mask).logits
        return logits[..., : self.symbol_count]


register_components(
    Component(
        "masked_lm",
        MaskedLM,
        {"symbol_count": "symbols", "role_ids": "roles", "banned_ids": "banned"},
    )
)


def open_checkpoint(name: str) -> tuple[ModelConfig, nn.Module]:
    """Return the config and the network of a directory, or of a Hugging Face `NAME@REVISION`."""
    tokenizer, model = _load_checkpoint(name)
    vocabulary = Tokens.from_transformers(tokenizer)
    position_count = getattr(model.config, "max_position_embeddings", MAX_LENGTH)
    limits = (tokenizer.model_max_length, position_count - _RESERVED_POSITION_COUNT, MAX_LENGTH)
    max_length = min(limits) - BOUNDARY_TOKEN_COUNT
    if model.config.model_type == _ESM_MODEL_TYPE:
        codec = TextCodec(vocabulary, "fasta", max_length, max_length=max_length)
        penalized_ids = tokenizer.convert_tokens_to_ids(list(_AMBIGUOUS_RESIDUES))
    else:
        length = min(DEFAULT_WINDOW_LENGTH, max_length)
        codec = TextCodec(vocabulary, "text", length, max_length=max_length)
        penalized_ids = []
    kernel = ComponentConfig(Absorbing, symbols=len(vocabulary))
    process: ProcessConfig = ComponentConfig(CategoricalDiffusion, kernel=kernel)
    network_config: NetworkConfig = ComponentConfig(
        MaskedLM,
        config=model.config.to_json_string(),
        symbol_count=len(vocabulary),
        role_ids=_get_role_ids(tokenizer),
        banned_ids=sorted({*vocabulary.special_ids, *_find_reserved_tokens(vocabulary)}),
        tokenizer_config=serialize_tokenizer_config(tokenizer),
        penalized_ids=penalized_ids,
    )
    network = ComponentConfig(MaskedLM, **network_config.arguments, model=model).build()
    return create_model_config(codec, process, network_config), network


def load_token_embeddings(name: str, codec: Codec) -> Tensor:
    """Return a pretrained model's embedding of each token, shape (symbol_count, width).

    Args:
        name: A local directory, or a Hugging Face `NAME` or `NAME@REVISION`.
        codec: Its vocabulary must be that of this model.
    """
    message = f"`embeddings={name!r}` needs that model's tokens. Pass `tokenizer={name!r}` too."
    if not (isinstance(codec, TextCodec) and isinstance(codec.vocabulary, Tokens)):
        raise InputError(message)
    tokenizer, model = _load_checkpoint(name)
    require(tokenizer.get_vocab() == codec.vocabulary.tokenizer.get_vocab(), message)
    embeddings: Tensor = model.get_input_embeddings().weight
    return embeddings.detach()[: codec.symbol_count]


def _build_model(config: str) -> LibraryObject:
    transformers = import_extra("transformers", "pretrained")
    arguments = json.loads(config)
    validate_sizes(arguments)
    model_config = transformers.AutoConfig.for_model(**arguments)
    return transformers.AutoModelForMaskedLM.from_config(model_config, trust_remote_code=False)


def _load_checkpoint(name: str) -> tuple[LibraryObject, LibraryObject]:
    """Return the tokenizer and the model."""
    fetch_files(name, "*.json", "*.txt", "*.model")
    directory, variant = fetch_weights(name, "model")
    transformers = import_extra("transformers", "pretrained")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        validate_sizes(read_json(directory, "config.json")[0])
        model, missing_keys = load_transformers_model(
            transformers.AutoModelForMaskedLM, directory, variant
        )
    except (OSError, ValueError, RuntimeError) as error:
        reason = summarize_error(error)
        raise InputError(f"Cannot load {name} as a masked language model: {reason}") from error
    require(
        not missing_keys,
        f"{name} is not a masked language model: it lacks {sorted(missing_keys)[:3]}.",
    )
    require(tokenizer.mask_token_id is not None, f"The tokenizer of {name} has no mask token.")
    return tokenizer, model


def _get_role_ids(tokenizer: LibraryObject) -> dict[str, int]:
    pad_id = tokenizer.pad_token_id
    sep_id = tokenizer.sep_token_id
    role_ids = {
        "pad": tokenizer.mask_token_id if pad_id is None else pad_id,
        "mask": tokenizer.mask_token_id,
        "cls": tokenizer.cls_token_id,
        "sep": tokenizer.eos_token_id if sep_id is None else sep_id,
    }
    return {role: index for role, index in role_ids.items() if index is not None}


def _find_reserved_tokens(vocabulary: Tokens) -> list[int]:
    """Return the ids of reserved tokens, except those that the tokenizer produces from text."""
    tokenizer = vocabulary.tokenizer
    return [
        index
        for token, index in tokenizer.get_vocab().items()
        if _RESERVED_TOKEN.fullmatch(token) and index not in tokenizer.encode(token).ids
    ]
