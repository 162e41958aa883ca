"""Text as a condition, embedded by a frozen pretrained encoder."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backdrift.conditioning import ConditionField
from backdrift.conditioning.encoder import FieldSpec
from backdrift.data import cache
from backdrift.data.dataset import Rows, Values, sample_examples
from backdrift.data.fields.base import Field
from backdrift.data.fields.texts import factorize_texts
from backdrift.data.hub import fetch_files, fetch_weights, load_transformers_model, summarize_error
from backdrift.runtime.devices import choose_device, disable_tf32
from backdrift.runtime.errors import InputError, import_extra, require
from backdrift.runtime.logging import create_progress_bar

BATCH_SIZE = 64
MAX_TOKENS = 256
MIN_CACHED_TEXTS = 64
MAX_SAMPLED_TEXTS = 4096
PROBE_TEXT = "A photograph of three red foxes."
PROBE_TOLERANCE = 0.02

type Embed = Callable[[Sequence[str]], Tensor]


@dataclass(frozen=True, eq=False)
class EmbeddedTextField(Field):
    """Text as the mean of an encoder's last hidden states. An empty string is absent.

    Attributes:
        encoder: A Hugging Face name or a directory.
        probe: The embedding of `PROBE_TEXT`, which identifies the encoder's weights.
        mean, scale: The mean embedding of the training texts, and their overall spread.
    """

    encoder: str
    probe: Tensor
    mean: Tensor
    scale: float

    @classmethod
    def fit(cls, name: str, given: np.ndarray, encoder: str) -> Self:
        """Embed the strings in `given`, shape (count,), and take their statistics."""
        require(any(given), f"The condition {name!r} has no text.")
        if (path := Path(encoder).expanduser()).exists():
            encoder = str(path.resolve())
        probe = _load_encoder(encoder)([PROBE_TEXT])[0]
        field = cls(name, encoder, probe, torch.zeros_like(probe), 1.0)
        embeddings = Rows(field.prepare(given, strict=False), np.flatnonzero(given != ""))
        sample = torch.tensor(sample_examples(embeddings, MAX_SAMPLED_TEXTS))
        spread = float(sample.var(0, correction=0).mean().sqrt())
        return replace(field, mean=sample.mean(0), scale=spread or 1.0)

    @property
    def spec(self) -> FieldSpec:
        return FieldSpec("vector", (len(self.mean),))

    @property
    def cell_type(self) -> str:
        return "text"

    def describe(self) -> str:
        return f"text, embedded by {self.encoder}"

    def prepare(self, given: np.ndarray, strict: bool) -> Values:
        codes, texts = factorize_texts(self.name, given)
        if len(texts) < MIN_CACHED_TEXTS:
            return Rows(
                self._embed_texts(texts, np.empty((len(texts), len(self.mean)), "f4")), codes
            )
        shape = (len(texts), len(self.mean))

        def write_embeddings(path: Path) -> None:
            self._embed_texts(texts, np.memmap(path, np.float32, "w+", shape=shape))

        digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()
        key = cache.compute_cache_key([], (self.encoder, self.probe.tolist(), digest))
        path = cache.get_or_create_file(key, write_embeddings)
        return Rows(np.memmap(path, np.float32, "r", shape=shape).view(np.ndarray), codes)

    def encode(self, values: np.ndarray) -> ConditionField:
        embeddings = (torch.tensor(values) - self.mean) / self.scale
        return ConditionField(embeddings.nan_to_num(), ~embeddings[:, 0].isnan())

    def _embed_texts(self, texts: list[str], output: np.ndarray) -> np.ndarray:
        """Fill and return `output`, shape (texts, size). An empty text gets NaN."""
        embed = _load_encoder(self.encoder)
        probe = embed([PROBE_TEXT])[0]
        require(
            probe.shape == self.probe.shape
            and (probe - self.probe).norm() <= PROBE_TOLERANCE * self.probe.norm(),
            f"The weights of {self.encoder} have changed since this model was trained with it.",
        )
        lengths = np.array(list(map(len, texts)))
        order = lengths.argsort(kind="stable")  # Texts of like length need little padding.
        with create_progress_bar() as bar:
            for start in bar.track(range(0, len(texts), BATCH_SIZE), description="Embedding"):
                indices = order[start : start + BATCH_SIZE]
                output[indices] = embed([texts[index] or "." for index in indices]).numpy()
        output[lengths == 0] = np.nan
        return output


@functools.lru_cache(maxsize=1)
def _load_encoder(name: str) -> Embed:
    """Return a function from texts to float32 embeddings on the CPU, shape (texts, size)."""
    transformers = import_extra("transformers", "pretrained")
    fetch_files(name, "*config.json", "*token*.json", "vocab.*", "merges.txt", "*.model")
    directory, variant = fetch_weights(name, "model")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        model, _ = load_transformers_model(transformers.AutoModel, directory, variant)
    except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
        raise InputError(
            f"Cannot load {name} as a text encoder: {summarize_error(error)}"
        ) from error
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    if "text_model" in dict(model.named_children()):  # As in CLIP.
        model = model.text_model
    require(model.main_input_name == "input_ids", f"{name} is not a text model.")
    device = choose_device(None)
    model.to(device).eval()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    position_count = model.config.to_dict().get("max_position_embeddings", MAX_TOKENS)
    max_length = min(tokenizer.model_max_length, position_count, MAX_TOKENS)

    @torch.no_grad()
    def embed(texts: Sequence[str]) -> Tensor:
        inputs = tokenizer(
            list(texts), padding=True, truncation=True, max_length=max_length, return_tensors="pt"
        ).to(device)
        with disable_tf32():
            output = model(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask)
        weights = inputs.attention_mask[..., None]
        pooled: Tensor = (output.last_hidden_state * weights).sum(1) / weights.sum(1).clamp(min=1)
        return pooled.cpu()

    return embed
