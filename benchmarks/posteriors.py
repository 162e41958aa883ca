"""Compare posteriors from 10,000 simulations with reference ones, and race the `sbi` package.

    python benchmarks/posteriors.py --data DIRECTORY [--parts two_moons slcp] [--picture FILE]

The directory holds sbi_two_moons.npz and sbi_slcp.npz. The race needs `pip install sbi`; an empty
`--peers` leaves it out. Times cover training and 2,000 draws for each of ten observations.

C2ST is the five-fold cross-validated accuracy of an MLP that tells those draws from the reference:
0.5 is perfect. It is slow on SLCP, where only the first fold is scored.
"""

import argparse
import contextlib
import io
import tempfile
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np
import simulators
import torch
from matplotlib.figure import Figure
from result_table import Result, ResultTable
from simulators import DRAW_COUNT, Problem
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier
lazy from sbi.inference import FMPE, NPE
lazy from sbi.neural_nets import posterior_nn
lazy from sbi.utils import BoxUniform

import backdrift
from backdrift.runtime.logging import logger

PARTS = ("two_moons", "slcp", "linear", "mixture", "curve")
PRIOR_LIMITS = {"two_moons": 1, "slcp": 3}
PICTURE_DIMENSIONS = {"two_moons": [0, 1], "slcp": [2, 3]}
FOLD_COUNT = 5
RACE_FOLD_COUNTS = {"two_moons": FOLD_COUNT, "slcp": 1}
RACE_FRACTIONS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
"""The shorter budgets, as fractions of the full one."""

SIDE_FRACTION = 1 / 2
"""The budget of the problems outside the race."""

PEERS = {
    "nsf": ("nsf", {}),
    "nsf-fast": ("nsf", {"training_batch_size": 512, "learning_rate": 2e-3}),
    "fmpe": ("fmpe", {"training_batch_size": 512, "learning_rate": 2e-3}),
}
"""Each one's estimator and training options. All stop early by their own validation loss."""


def compute_c2st(draws: np.ndarray, problem: Problem, fold_count: int = FOLD_COUNT) -> float:
    """Return the mean accuracy over the observations, as in Lueckmann et al. 2021."""
    width = 10 * draws.shape[2]
    classifier = MLPClassifier((width, width), max_iter=10_000, random_state=0)
    labels = np.repeat([0, 1], DRAW_COUNT)
    folds = list(islice(KFold(FOLD_COUNT, shuffle=True, random_state=0).split(labels), fold_count))
    accuracies = []
    for own, reference in zip(draws, problem.posteriors, strict=True):
        points = (np.concatenate([own, reference]) - reference.mean(0)) / reference.std(0)
        accuracies.append(cross_val_score(classifier, points.astype(np.float32), labels, cv=folds))
    return float(np.mean(accuracies))


def run_backdrift(problem: Problem, seconds: float) -> tuple[np.ndarray, float]:
    """Return the draws, shape (observations, draws, dimensions), and the seconds taken."""
    start = perf_counter()
    model = backdrift.train(problem.parameters, condition=problem.simulations, minutes=seconds / 60)
    draws = [model.sample(DRAW_COUNT, condition=row[None], seed=0) for row in problem.observations]
    return np.stack(draws), perf_counter() - start


def run_sbi(problem: Problem, peer: str, max_epochs: int | None) -> tuple[np.ndarray, float]:
    """Return what `run_backdrift` does. Unlike Backdrift, `sbi` is given the prior."""
    estimator, options = PEERS[peer]
    if max_epochs:
        options = options | {"max_num_epochs": max_epochs}
    limits = torch.full(problem.parameters.shape[1:], float(problem.limit))
    prior = BoxUniform(-limits, limits)
    torch.manual_seed(0)
    # It prints its progress, and writes logs to the working directory.
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        inference = FMPE(prior) if estimator == "fmpe" else NPE(prior, posterior_nn(estimator))
        start = perf_counter()
        pairs = map(torch.tensor, (problem.parameters, problem.simulations))
        inference.append_simulations(*pairs).train(**options)
        posterior = inference.build_posterior()
        draws = [
            posterior.sample((DRAW_COUNT,), x=row, show_progress_bars=False)
            for row in torch.tensor(problem.observations)
        ]
        return torch.stack(draws).numpy(), perf_counter() - start


def run_race(name: str, problem: Problem, arguments: argparse.Namespace) -> np.ndarray:
    """Print the C2ST of each method and budget, and return the draws of the full budget."""
    table = ResultTable(name, ["C2ST"], "Folds")

    def add_row(method: str, draws: np.ndarray, seconds: float, fold_count: int) -> Result:
        c2st = compute_c2st(draws, problem, fold_count)
        return table.add_row(method, seconds, [c2st], fold_count)

    fold_count = RACE_FOLD_COUNTS[name]
    full_draws, seconds = run_backdrift(problem, arguments.seconds)
    add_row("Backdrift", full_draws, seconds, fold_count)
    peers = {
        peer: add_row(f"sbi {peer}", *run_sbi(problem, peer, arguments.peer_epochs), fold_count)
        for peer in arguments.peers
    }
    if peers:
        best_peer = min(peers, key=lambda peer: peers[peer].metrics)
        for fraction in RACE_FRACTIONS:
            run = run_backdrift(problem, fraction * arguments.seconds)
            if add_row("Backdrift", *run, fold_count).metrics <= peers[best_peer].metrics:
                break
        table.print_speedups("Backdrift", f"sbi {best_peer}", peers[best_peer])
    return full_draws


def check_linear_gaussian(seconds: float) -> None:
    """Print the bound beside the entropy, and the errors of the draws' first two moments."""
    simulator = simulators.LinearGaussian()
    parameters, simulations = simulator.simulate_pairs(simulators.SIMULATION_COUNT)
    model = backdrift.train(parameters, condition=simulations, minutes=seconds / 60)
    parameters, simulations = simulator.simulate_pairs(DRAW_COUNT)
    score = model.score(parameters, condition=simulations)
    observations = simulations[: simulators.OBSERVATION_COUNT]
    draws = model.sample(condition=observations, draws=DRAW_COUNT, seed=0)
    draws = draws.reshape(len(observations), DRAW_COUNT, -1)
    offsets = draws - simulator.compute_means(observations)[:, None]
    whitened = offsets @ np.linalg.inv(np.linalg.cholesky(simulator.covariance)).T
    mean_error = np.sqrt(np.square(whitened.mean(1)).mean())
    widths = np.sqrt(np.linalg.eigvalsh(np.mean([np.cov(each.T) for each in whitened], axis=0)))
    print(f"Linear Gaussian, {seconds:g} s:\n")
    print(f"- bound: {score.bits_per_dim:.3f} ± {score.stderr:.3f} bits/dim")
    print(f"- entropy: {simulator.compute_entropy():.3f} bits/dim")
    print(f"- error of the mean: {mean_error:.3f} posterior standard deviations")
    print(f"- width over the exact width, by direction: {widths[0]:.3f} to {widths[-1]:.3f}")


def save_picture(results: dict[str, tuple[Problem, np.ndarray]], path: Path) -> None:
    """Plot the reference and the draws for each problem's first observation."""
    figure = Figure((4.4 * len(results), 2.5), layout="constrained")
    subfigures = figure.subfigures(1, len(results), squeeze=False)[0]
    for subfigure, (name, (problem, draws)) in zip(subfigures, results.items(), strict=True):
        dimensions = PICTURE_DIMENSIONS[name]
        panels = {"reference": problem.posteriors[0], "Backdrift": draws[0]}
        grid = subfigure.subplots(1, 2, sharex=True, sharey=True)
        for axes, (title, points) in zip(grid, panels.items(), strict=True):
            axes.plot(*points[:, dimensions].T, ".", markersize=1)
            axes.set(title=f"{name}: {title}", xlabel=f"θ{dimensions[0] + 1}")
            axes.title.set_fontsize("medium")
        grid[0].set_ylabel(f"θ{dimensions[1] + 1}")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=120, help="the full training budget")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--peer-epochs", type=int, help="a limit, to check that the peers run")
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    side_seconds = SIDE_FRACTION * arguments.seconds
    creators = {
        "mixture": simulators.create_mixture_problem,
        "curve": simulators.create_curve_problem,
    }
    results = {}
    for name in arguments.parts:
        if name in PRIOR_LIMITS:
            path = arguments.data / f"sbi_{name}.npz"
            problem = simulators.load_problem(path, PRIOR_LIMITS[name])
            results[name] = (problem, run_race(name, problem, arguments))
        elif name in creators:
            problem = creators[name]()
            draws, seconds = run_backdrift(problem, side_seconds)
            table = ResultTable(name, ["C2ST"])
            table.add_row("Backdrift", seconds, [compute_c2st(draws, problem)])
        else:
            check_linear_gaussian(side_seconds)
        print()
    if arguments.picture and results:
        save_picture(results, arguments.picture)


if __name__ == "__main__":
    main()
