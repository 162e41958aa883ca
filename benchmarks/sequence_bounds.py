"""Train with default settings, and compare the held-out bound with a classical model's likelihood.

A tenth of the data is kept from both: the end of running text, or else a random tenth of the
distinct sequences. Values are bits for each real symbol, and include the cost of the length.

    python benchmarks/sequence_bounds.py lines names.txt --minutes 3
    python benchmarks/sequence_bounds.py text tinyshakespeare.txt --minutes 20
    python benchmarks/sequence_bounds.py alignment luciferase_msa.fa.gz --minutes 5 --scored 200
"""

import argparse
import bz2
import itertools
import lzma
import math
import random
import tempfile
from collections import Counter
from pathlib import Path

import backdrift
from backdrift.data.text.text_files import read_texts

BOUNDARY = "\n"


def score_trigram(train: list[str], test: list[str]) -> dict[str, float]:
    """Interpolate with shorter contexts. The two strengths are tuned on the test set itself."""

    def count_trigrams(lines: list[str]) -> Counter[str]:
        padded = (2 * BOUNDARY + line + BOUNDARY for line in lines)
        return Counter(line[i : i + 3] for line in padded for i in range(len(line) - 2))

    counts = Counter[str]()
    contexts = Counter[str]()
    test_counts = count_trigrams(test)
    for trigram, count in count_trigrams(train).items():
        for start in range(3):
            counts[trigram[start:]] += count
            contexts[trigram[start:2]] += count

    def compute_bits(strengths: tuple[float, ...]) -> float:
        total = 0.0
        for trigram, count in test_counts.items():
            probability = (counts[trigram[2]] + 0.5) / (contexts[""] + 0.5 * symbol_count)
            for start, strength in zip((1, 0), strengths, strict=True):
                context = contexts[trigram[start:2]]
                probability = (counts[trigram[start:]] + strength * probability) / (
                    context + strength
                )
            total -= count * math.log2(probability)
        return total / sum(map(len, test))

    symbol_count = len(set("".join(train + test))) + 1
    return {"trigram": min(map(compute_bits, itertools.product([1, 2, 5, 10, 20, 50], repeat=2)))}


def score_compressors(train: list[str], test: list[str]) -> dict[str, float]:
    """Count the bytes that the test text adds after the training text."""
    before = train[0].encode()
    (after,) = test
    methods = {"xz": lambda data: lzma.compress(data, preset=9), "bzip2": bz2.compress}
    return {
        name: 8 * (len(compress(before + after.encode())) - len(compress(before))) / len(after)
        for name, compress in methods.items()
    }


def score_columns(train: list[str], test: list[str]) -> dict[str, float]:
    symbol_count = len(set("".join(train + test)))
    counts = [Counter(column) for column in zip(*train, strict=True)]
    total = sum(
        -math.log2((column[symbol] + 0.5) / (len(train) + 0.5 * symbol_count))
        for sequence in test
        for column, symbol in zip(counts, sequence, strict=True)
    )
    return {"column frequencies": total / sum(map(len, test))}


def split_data(path: Path, kind: str) -> tuple[list[str], list[str]]:
    strings = read_texts(path, kind, None).read_all()
    if kind == "text":
        split_index = len(strings[0]) * 9 // 10
        return [strings[0][:split_index]], [strings[0][split_index:]]
    distinct = sorted(set(strings))
    test_strings = set(random.Random(0).sample(distinct, len(distinct) // 10))
    return [s for s in strings if s not in test_strings], [s for s in strings if s in test_strings]


def main() -> None:
    baselines = {"lines": score_trigram, "text": score_compressors, "alignment": score_columns}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("form", choices=baselines)
    parser.add_argument("path", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--processes", nargs="+", default=["absorbing"])
    parser.add_argument("--scored", type=int, help="how many held-out sequences; by default all")
    parser.add_argument("--out", type=Path, help="where to keep the runs")
    arguments = parser.parse_args()
    kind = "text" if arguments.form == "text" else "lines"
    train, test = split_data(arguments.path, kind)
    test = random.Random(0).sample(test, min(len(test), arguments.scored or len(test)))
    for name, bits in baselines[arguments.form](train, test).items():
        print(f"{name}: {bits:.3f}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for process in arguments.processes:
            run_directory = Path(arguments.out or temporary_directory, process)
            model = backdrift.train(
                train, run_directory, kind=kind, process=process, minutes=arguments.minutes
            )
            score = model.score(test)
            print(f"{process}: {score.bits_per_dim:.3f} ± {score.stderr:.3f}")
            print(
                *map(repr, model.sample(12 if arguments.form == "lines" else 3, seed=0)), sep="\n"
            )


if __name__ == "__main__":
    main()
