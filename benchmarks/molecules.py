"""Train on QM9's SMILES given logP, and judge the samples with RDKit, which this script needs.

No sample is rejected. Uniqueness, novelty and logP are those of the valid samples. QM9 lists most
small molecules, so a faithful sample is often in it: novelty compares with the training split.

    python benchmarks/molecules.py DATA_DIRECTORY --minutes 20 --plot docs/images/molecules.png
"""

import argparse
import gzip
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from rdkit import Chem, RDLogger
from rdkit.Chem import Crippen
from scipy.stats import ks_2samp

import backdrift


def describe_molecules(strings: Sequence[str]) -> pd.DataFrame:
    """Return the canonical SMILES and the logP of the valid strings, indexed by position."""
    molecules = enumerate(map(Chem.MolFromSmiles, strings))
    rows = {
        index: (Chem.MolToSmiles(molecule), Crippen.MolLogP(molecule))
        for index, molecule in molecules
        if molecule is not None
    }
    return pd.DataFrame(list(rows.values()), list(rows), ["canonical", "logp"])


def save_plot(
    real: pd.DataFrame, sampled: pd.DataFrame, requested: pd.DataFrame, path: Path
) -> None:
    """Draw the distribution of logP with no condition, and logP against the requested value."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    bins = np.linspace(-3, 4, 29)
    left.hist(real["logp"], bins, density=True, color="0.8", label="real")
    left.hist(sampled["logp"], bins, density=True, histtype="step", label="sampled")
    left.set(title="No condition", xlabel="logP", ylabel="density")
    left.legend()
    right.axline((0, 0), slope=1, color="0.8", zorder=0)
    right.scatter(requested["target"], requested["logp"], s=4)
    right.set(title="With a condition", xlabel="requested logP", ylabel="logP of the sample")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="holds qm9.smi.gz")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--count", type=int, default=1000, help="samples for each row")
    parser.add_argument("--out", type=Path, help="keeps the run; an existing run is not retrained")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    RDLogger.DisableLog("rdApp.*")
    count = arguments.count

    compressed = (arguments.directory / "qm9.smi.gz").read_bytes()
    smiles = gzip.decompress(compressed).decode().split()
    data = describe_molecules(smiles).join(pd.Series(smiles, name="smiles"))
    data = data.sample(frac=1, random_state=0)
    test = data[:count]
    training = data[count:]
    if arguments.out is not None and arguments.out.exists():
        model = backdrift.load(arguments.out)
    else:
        model = backdrift.train(
            training,
            arguments.out,
            column="smiles",
            condition_columns=["logp"],
            minutes=arguments.minutes,
        )

    targets = test["logp"].to_numpy()
    requests = {
        "no condition": {},
        "no condition, random order alone": {"sampler": "random"},
        "given logP": {"condition": test[["logp"]]},
    }
    print("| Samples | Seconds | Valid | Unique | Novel | KS distance of logP | Correlation |")
    print("|---" * 7 + "|")
    results = {}
    for name, options in requests.items():
        start = time.perf_counter()
        samples = model.sample(count, seed=0, **options)
        seconds = time.perf_counter() - start
        valid = describe_molecules(samples)
        results[name] = valid.assign(target=targets[valid.index])
        correlation = results[name]["target"].corr(valid["logp"])
        cells = [
            name,
            f"{seconds:.1f}",
            f"{len(valid) / count:.1%}",
            f"{valid['canonical'].nunique() / len(valid):.1%}",
            f"{1 - valid['canonical'].isin(training['canonical']).mean():.1%}",
            f"{ks_2samp(valid['logp'], data['logp']).statistic:.3f}",
            f"{correlation:.3f}" if "condition" in options else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    if arguments.plot is not None:
        save_plot(data, results["no condition"], results["given logP"], arguments.plot)


if __name__ == "__main__":
    main()
