"""Random numbers that depend on (seed, example, draw) and not on the batch or the device."""

import hashlib
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

type Device = torch.device | str

_GOLDEN_GAMMA = -0x61C8864680B583EB  # 2**64 / golden ratio, as a signed integer

PRECOMPUTED_DRAW_COUNT = 12
"""The most draws that a stream from `RandomStream.from_keys` can make."""


class RandomStream:
    """A counter-based generator. Row i of each draw belongs to example `first + i`.

    Example 7 thus gets the same noise in any batch, and a training step can be replayed from
    its number alone.

    Args:
        key: Whatever identifies the stream, such as a seed, a purpose and a step.
        first: The index of the batch's first example.
        indices: Each example's index, shape (batch,), instead of consecutive ones from `first`.
            Examples with the same index get the same noise.
    """

    def __init__(self, *key: int | str, first: int = 0, indices: Tensor | None = None) -> None:
        self.key = key
        self.first = first
        self.indices = indices
        self.draw_count = 0
        self._keys: Tensor | None = None

    def compute_keys(self) -> Tensor:
        """Return the argument of `from_keys` that reproduces this stream: int64, on the CPU."""
        draws = range(self.draw_count + 1, self.draw_count + 1 + PRECOMPUTED_DRAW_COUNT)
        offset = self.first * _GOLDEN_GAMMA
        keys = [(self._hash_key(draw) + offset + 2**63) % 2**64 - 2**63 for draw in draws]
        # The increment is data too: Triton rejects a 64-bit constant times an index.
        return torch.tensor([_GOLDEN_GAMMA, *keys])

    @classmethod
    def from_keys(cls, keys: Tensor) -> Self:
        """Return a stream that hashes nothing on the host, and so can be compiled or captured.

        Args:
            keys: The result of `compute_keys`, on the device that draws by default.
        """
        stream = cls()
        stream._keys = keys
        return stream

    def uniform(self, shape: Sequence[int], device: Device | None = None) -> Tensor:
        """Draw float64 numbers strictly inside (0, 1)."""
        return _to_unit_interval(self._draw_words(shape, device))

    def normal(self, like: Tensor) -> Tensor:
        """Draw standard normal noise with the shape and device of `like`, in float32 or better."""
        odd = 2 * (self._draw_words(like.shape, like.device) >> 40) + 1
        dtype = torch.promote_types(like.dtype, torch.float32)
        return math.sqrt(2) * torch.erfinv(odd.to(dtype) * 2.0**-24)

    def low_discrepancy(self, count: int, device: Device | None = None) -> Tensor:
        """Draw one float64 uniform number for each example, such that any batch covers (0, 1)."""
        return _to_unit_interval(self._draw_row_counters(count, device))

    def _hash_key(self, draw: int) -> int:
        name = "/".join(map(str, (*self.key, draw)))
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)

    @property
    def _increment(self) -> Tensor | int:
        return _GOLDEN_GAMMA if self._keys is None else self._keys[0]

    def _draw_row_counters(self, count: int, device: Device | None) -> Tensor:
        self.draw_count += 1
        key: Tensor | int
        if self._keys is None:
            key = self._hash_key(self.draw_count)
            device = device or "cpu"
        else:
            key = self._keys[self.draw_count]
            device = device or self._keys.device
        if self.indices is not None:
            return self.indices.to(device) * self._increment + key
        return torch.arange(self.first, self.first + count, device=device) * self._increment + key

    def _draw_words(self, shape: Sequence[int], device: Device | None) -> Tensor:
        row_keys = _mix_bits(self._draw_row_counters(shape[0], device))
        columns = torch.arange(math.prod(shape[1:]), device=row_keys.device)
        return _mix_bits(row_keys[:, None] + columns * self._increment).reshape(tuple(shape))


type Seed = int | RandomStream | None


def as_stream(seed: Seed) -> RandomStream:
    """Return the stream for a seed. None takes one from torch's global generator."""
    if isinstance(seed, RandomStream):
        return seed
    return RandomStream(draw_seed() if seed is None else seed)


def draw_seed() -> int:
    """Draw a seed from torch's global generator, so that `torch.manual_seed` governs it."""
    return int(torch.randint(2**31, ()))


def _to_unit_interval(words: Tensor) -> Tensor:
    return (_extract_top_bits(words, 52).double() + 0.5) * 2.0**-52


def _extract_top_bits(words: Tensor, count: int) -> Tensor:
    return (words >> (64 - count)).bitwise_and_((1 << count) - 1)


def _mix_bits(words: Tensor) -> Tensor:
    """Scramble 64-bit words in place with SplitMix64's finalizer (Steele et al. 2014)."""
    words.bitwise_xor_(_extract_top_bits(words, 34)).mul_(-0x40A7B892E31B1A47)
    words.bitwise_xor_(_extract_top_bits(words, 37)).mul_(-0x6B2FB644ECCEEE15)
    return words.bitwise_xor_(_extract_top_bits(words, 33))
