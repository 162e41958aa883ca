"""Symbols of text: characters, or the tokens of a Hugging Face tokenizer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from backdrift.data.hub import LibraryObject
from backdrift.data.model_names import split_revision
from backdrift.runtime.errors import InputError, import_extra, require

type Tokenizer = Any
"""A `tokenizers.Tokenizer`, whose package is optional."""

ESM_TOKENIZER_CLASS = "EsmTokenizer"
_ERROR_CONTEXT_LENGTH = 20


class Continuation(NamedTuple):
    """Decoded text to append to other text.

    Attributes:
        joins_word: Whether it continues the word before the other text's final space, as the
            token "##s" does after "cat ". It then replaces that space.
    """

    text: str
    joins_word: bool = False

    def append_to(self, text: str) -> str:
        """Return `text` followed by this continuation."""
        return (text.removesuffix(" ") if self.joins_word else text) + self.text


@dataclass(frozen=True)
class Characters:
    """One symbol for each character of a sorted alphabet."""

    alphabet: str
    unit = "characters"

    @classmethod
    def fit(cls, texts: Iterable[str]) -> Self:
        """Return the vocabulary of every character in `texts`."""
        return cls("".join(sorted(set(chain.from_iterable(texts)))))

    def __len__(self) -> int:
        return len(self.alphabet)

    @cached_property
    def characters(self) -> frozenset[str]:
        """Every character that decoded text can hold."""
        return frozenset(self.alphabet)

    def can_encode(self, text: str) -> bool:
        """Return whether `encode` accepts `text`."""
        return self.characters.issuperset(text)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the int32 symbols of each text, or refuse the first unknown character."""
        alphabet = _get_code_points(self.alphabet)
        code_points = _get_code_points("".join(texts))
        symbols = alphabet.searchsorted(code_points).clip(max=len(alphabet) - 1).astype(np.int32)
        if (alphabet[symbols] != code_points).any():
            text = next(text for text in texts if not self.can_encode(text))
            start = next(index for index, symbol in enumerate(text) if not self.can_encode(symbol))
            raise _create_unknown_symbol_error(text, start, start + 1)
        ends = np.cumsum([len(text) for text in texts])
        return np.split(symbols, ends[:-1])

    def decode(self, symbols: np.ndarray) -> str:
        """Return the text of `symbols`, shape (count,)."""
        return "".join(self.alphabet[symbol] for symbol in symbols.tolist())

    def trim_before_gap(self, text: str) -> str:
        """Return the part of a text that is encoded when a gap follows it."""
        return text

    def decode_continuation(
        self, text: str, last_symbol: np.ndarray, symbols: np.ndarray
    ) -> Continuation:
        """Decode symbols that follow a text.

        Args:
            text: The preceding text. Its last two characters are enough.
            last_symbol: The last symbol of that text, shape (1,), or shape (0,) if it has none.
            symbols: The symbols to decode, shape (count,).
        """
        return Continuation(self.decode(symbols))


@dataclass(frozen=True)
class Tokens:
    """The tokens of a tokenizer, which is kept whole as its JSON definition."""

    definition: str
    unit = "tokens"

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        """Load the tokenizer of a Hugging Face `NAME` or `NAME@REVISION`, or of a directory."""
        loader = import_extra("transformers", "pretrained").AutoTokenizer
        repository, revision = split_revision(name)
        try:
            tokenizer = loader.from_pretrained(
                repository, revision=revision, trust_remote_code=False
            )
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"Cannot load the tokenizer of {name}: {error}") from error
        return cls.from_transformers(tokenizer)

    @classmethod
    def from_transformers(cls, tokenizer: LibraryObject) -> Self:
        """Convert a loaded tokenizer of the transformers library."""
        class_name = type(tokenizer).__name__
        if class_name == ESM_TOKENIZER_CLASS:
            return cls(_build_residue_tokenizer(tokenizer).to_str())
        require(
            tokenizer.is_fast,
            f"The tokenizer {class_name} is not supported: it has no tokenizer.json.",
        )
        return cls(tokenizer.backend_tokenizer.to_str())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The parsed definition, set to neither truncate nor pad."""
        tokenizer = import_extra("tokenizers", "pretrained").Tokenizer.from_str(self.definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # "[SEP]" in the user's text is just text.
        return tokenizer

    @cached_property
    def special_ids(self) -> list[int]:
        """The tokens that stand for no text, the unknown token among them."""
        added = self.tokenizer.get_added_tokens_decoder()
        return sorted(index for index, token in added.items() if token.special)

    @cached_property
    def _subword_prefix(self) -> str:
        """The mark, such as "##", that a WordPiece decoder leaves on the first token."""
        decoder = self.tokenizer.decoder
        is_wordpiece = isinstance(
            decoder, import_extra("tokenizers.decoders", "pretrained").WordPiece
        )
        return decoder.prefix if is_wordpiece else ""

    def __len__(self) -> int:
        return int(self.tokenizer.get_vocab_size())

    @cached_property
    def characters(self) -> frozenset[str]:
        """The characters in the text of all tokens."""
        return frozenset(self.decode(np.arange(len(self))))

    def can_encode(self, text: str) -> bool:
        """Return whether `encode` accepts `text`."""
        ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        return set(ids).isdisjoint(self.special_ids)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the int32 ids of each text, or refuse text that maps to a special token."""
        special_ids = set(self.special_ids)
        rows = []
        encodings = self.tokenizer.encode_batch(list(texts), add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            ids = encoding.ids
            if not special_ids.isdisjoint(ids):
                index = next(index for index, token in enumerate(ids) if token in special_ids)
                raise _create_unknown_symbol_error(text, *encoding.offsets[index])
            rows.append(np.array(ids, dtype=np.int32))
        return rows

    def decode(self, symbols: np.ndarray) -> str:
        """Return the text of `symbols`, shape (count,), without special tokens."""
        return str(self.tokenizer.decode(symbols.tolist(), skip_special_tokens=True))

    def trim_before_gap(self, text: str) -> str:
        """Drop a final space, which many tokenizers make part of the word after it."""
        return text.removesuffix(" ")

    def decode_continuation(
        self, text: str, last_symbol: np.ndarray, symbols: np.ndarray
    ) -> Continuation:
        """Decode tokens that follow a text, as in `Characters.decode_continuation`."""
        # Whether a token brings a space with it shows only after another token.
        decoded = self.decode(np.concatenate([last_symbol, symbols]))
        addition = decoded.removeprefix(self.decode(last_symbol))
        if not len(last_symbol):
            addition = addition.removeprefix(self._subword_prefix)
        joins_word = text.endswith(" ") and text[-2:-1].isalnum() and addition[:1].isalnum()
        if not text or text[-1].isspace():
            addition = addition.removeprefix(" ")
        return Continuation(addition, joins_word)


type Vocabulary = Characters | Tokens


def _build_residue_tokenizer(esm_tokenizer: LibraryObject) -> Tokenizer:
    """Return the equivalent of ESM's Python tokenizer: one token for each character."""
    tokenizers = import_extra("tokenizers", "pretrained")
    ids = esm_tokenizer.get_vocab()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, esm_tokenizer.unk_token))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated")
    tokenizer.decoder = tokenizers.decoders.Fuse()
    # This includes "<null_1>", which only pads the vocabulary.
    tokenizer.add_special_tokens([token for token in ids if len(token) > 1])
    return tokenizer


def _get_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")


def _create_unknown_symbol_error(text: str, start: int, end: int) -> InputError:
    context = text[max(0, start - _ERROR_CONTEXT_LENGTH) : end + _ERROR_CONTEXT_LENGTH]
    symbol = text[start:end]
    return InputError(f"The model has no symbol for {symbol!r}, which occurs in {context!r}.")
