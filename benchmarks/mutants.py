"""Rank the single mutants of TEM-1 β-lactamase with ESM-2, against their measured fitness.

The data is that of Stiffler et al. (2015), as facebookresearch/esm distributes it. The baseline is
the usual transformers loop, with one call for each masked position.

    python benchmarks/mutants.py --data DIRECTORY [--model NAME] [--plot docs/images/mutants.png]
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import pandas as pd
import torch
import transformers
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import spearmanr

import backdrift

DEFAULT_MODEL = "facebook/esm2_t12_35M_UR50D"
RESIDUES = "GAVLIMPFWYSTCNQDEKRH"


class TransformersLoop:
    """Masked marginals with the transformers library alone."""

    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()

    @torch.no_grad()
    def score_mutants(self, wild_type: str, mutants: list[str]) -> np.ndarray:
        """Return the log-odds of single mutants."""
        ids = self.tokenizer(wild_type, return_tensors="pt").input_ids
        log_odds = {}
        for position in {int(mutant[1:-1]) for mutant in mutants}:
            masked = ids.clone()
            masked[0, position] = self.tokenizer.mask_token_id
            logits = self.model(masked).logits[0, position]
            log_odds[position] = (logits - logits[ids[0, position]]).tolist()
        token_ids = self.tokenizer.get_vocab()
        return np.array([log_odds[int(mutant[1:-1])][token_ids[mutant[-1]]] for mutant in mutants])


def measure_method(
    name: str, score_mutants: Callable[[], np.ndarray], fitness: pd.Series
) -> np.ndarray:
    """Print one row of the table, and return the scores."""
    wall_start = perf_counter()
    cpu_start = process_time()
    scores = score_mutants()
    seconds = f"{perf_counter() - wall_start:.1f} | {process_time() - cpu_start:.1f}"
    print(f"| {name} | {spearmanr(scores, fitness).statistic:.4f} | {seconds} |", flush=True)
    return scores


def save_plot(table: pd.DataFrame, path: Path) -> None:
    """Draw log-odds against fitness, and both by position and residue."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplot_mosaic(
        [["scatter", "log_odds"], ["scatter", "fitness"]], width_ratios=[1, 2]
    )
    panels["scatter"].scatter(table.log_odds, table.fitness, s=3, alpha=0.3, linewidths=0)
    correlation = spearmanr(table.log_odds, table.fitness).statistic
    panels["scatter"].set(
        xlabel="log-odds", ylabel="measured fitness", title=f"Spearman {correlation:.3f}"
    )
    table = table.assign(position=table.mutant.str[1:-1].astype(int), residue=table.mutant.str[-1])
    for column, title in {"log_odds": "Predicted", "fitness": "Measured"}.items():
        grid = table.pivot_table(column, index="residue", columns="position")
        grid = grid.reindex(list(RESIDUES))
        extent = (0.5, grid.shape[1] + 0.5, len(RESIDUES) - 0.5, -0.5)
        image = panels[column].imshow(grid, aspect="auto", extent=extent, interpolation="nearest")
        panels[column].set_yticks(range(len(RESIDUES)), list(RESIDUES), fontsize=5)
        panels[column].set_ylabel(title)
        figure.colorbar(image, pad=0.01)
    panels["fitness"].set_xlabel("position")
    figure.savefig(path, dpi=100)
    with Image.open(path) as picture:
        picture.convert("RGB").quantize(128).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="holds the lactamase_* files")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--count", type=int, help="score only the first mutants")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.data / "lactamase_mutants.csv", nrows=arguments.count)
    wild_type = "".join((arguments.data / "lactamase_wild.fa").read_text().splitlines()[1:])
    mutants = table.mutant.tolist()
    model = backdrift.load(arguments.model, device="cpu")
    baseline = TransformersLoop(arguments.model)
    for scorer in (model, baseline):
        scorer.score_mutants(wild_type, mutants[:1])  # The first call pages the weights in.
    print(f"{arguments.model}, {len(mutants):,} mutants, {torch.get_num_threads()} threads\n")
    print("| Method | Spearman | Seconds | CPU seconds |\n|---|---|---|---|")
    scorers = {"Backdrift": model, "transformers loop": baseline, "Backdrift, repeated": model}
    scores, expected, repeated = (
        measure_method(name, partial(scorer.score_mutants, wild_type, mutants), table.fitness)
        for name, scorer in scorers.items()
    )
    print(f"\nThe repeat gives identical scores, and so ranks: {np.array_equal(scores, repeated)}")
    print(f"Greatest difference from the loop: {np.abs(scores - expected).max():.1e} nats")
    if arguments.plot:
        save_plot(table.assign(log_odds=scores), arguments.plot)


if __name__ == "__main__":
    main()
