"""Choose the kind of each field of a new model, and fit its encoding."""

import numpy as np
import pandas as pd

from backdrift.conditioning import LABEL
from backdrift.data.dataset import Dataset
from backdrift.data.fields.base import Field
from backdrift.data.fields.categories import CategoryField
from backdrift.data.fields.embedded_texts import EmbeddedTextField
from backdrift.data.fields.texts import TextField
from backdrift.data.fields.vectors import VectorField
from backdrift.modalities.arrays.fields import fit_array_field
from backdrift.modalities.base import AnyModality
from backdrift.pairing.columns import CAPTION_NAMES, STRING_TYPES
from backdrift.runtime.errors import require
from backdrift.settings import Settings

MAX_FIELDS = 2000
MAX_INFERRED_CATEGORIES = 1000
MAX_FEW_CATEGORIES = 20
MIN_MEAN_WORD_COUNT = 4


def fit_fields(modality: AnyModality, training: Dataset, settings: Settings) -> tuple[Field, ...]:
    """Return a field for each condition of `training`, which holds the user's own values."""
    require(
        LABEL not in training.conditions,
        f"A condition cannot be named {LABEL!r}. Rename it, or pass it as `labels`.",
    )
    require(
        len(training.conditions) <= MAX_FIELDS,
        f"There are more conditions than the limit of {MAX_FIELDS:,}. Pass them as one array.",
    )
    fields = tuple(_fit_field(name, modality, training, settings) for name in training.conditions)
    return modality.protect_fields(fields, training)


def _fit_field(name: str, modality: AnyModality, training: Dataset, settings: Settings) -> Field:
    given = training.conditions[name]
    if not isinstance(given[0], str):
        field = fit_array_field(name, training, modality.codec)
        return field or VectorField.fit(name, given[:])
    strings = given[:]
    types = {column.casefold(): cell_type for column, cell_type in settings.types.items()}
    cell_type = types.get(name.casefold())
    if cell_type not in STRING_TYPES:
        cell_type = _infer_string_type(name, strings)
    if cell_type == "category":
        return CategoryField.fit(name, strings)
    if settings.text_encoder is not None:
        return EmbeddedTextField.fit(name, strings, settings.text_encoder)
    return TextField.fit(name, strings, "characters" if modality.has_character_prompts else "words")


def _infer_string_type(name: str, strings: np.ndarray) -> str:
    distinct = [text for text in pd.unique(strings) if text]
    max_count = min(max(MAX_FEW_CATEGORIES, len(strings) // 2), MAX_INFERRED_CATEGORIES)
    word_count = sum(len(text.split()) for text in distinct)
    is_text = len(distinct) > max_count or word_count >= MIN_MEAN_WORD_COUNT * len(distinct)
    return "text" if is_text or name.casefold() in CAPTION_NAMES else "category"
