"""Draw the figures of the guide to the maths."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import make_moons

import backdrift
from backdrift import Model, Schedule
from backdrift.categorical import Absorbing, Embedding, Ordinal, Uniform
from backdrift.runtime.randomness import RandomStream

IMAGE_DIRECTORY = Path(__file__).parent / "images"
AXES_STYLE = {"xlim": (-3, 3), "ylim": (-3, 3), "xticks": [], "yticks": [], "aspect": "equal"}


def save_figure(name: str) -> None:
    plt.savefig(IMAGE_DIRECTORY / f"{name}.png", dpi=90)
    plt.close()


def compute_sigmas(times: torch.Tensor) -> torch.Tensor:
    return (-times / 2).exp()


def plot_trajectories(model: Model, x0: torch.Tensor) -> None:
    process = model.process
    rng = RandomStream(0)
    reverse = list(process.trajectory(model.network, x0.shape, sampler="ancestral", seed=0))
    _, grid = plt.subplots(2, 5, figsize=(10, 4.4))
    for (above, below), step in zip(grid.T, [0, 380, 500, 620, 999], strict=True):
        t = process.times[step : step + 1]
        above.scatter(*process.corrupt(x0, t, rng).T, s=1)
        below.scatter(*reverse[-1 - step].T, s=1, color="C1")
        above.set(title=f"b / a = {float(compute_sigmas(t)):.2g}", **AXES_STYLE)
        below.set(**AXES_STYLE)
    grid[0, 0].set_ylabel("forward →")
    grid[1, 0].set_ylabel("← learnt reverse")
    save_figure("trajectories")


def plot_score_field(model: Model, x0: torch.Tensor) -> None:
    points = torch.cartesian_prod(*[torch.linspace(-2.7, 2.7, 19)] * 2)
    denoiser = model.process.denoiser(model.network)
    for axes, sigma in zip(plt.subplots(1, 3, figsize=(10, 3.6))[1], [1.5, 0.5, 0.15], strict=True):
        t = torch.full((len(points),), -2 * np.log(sigma), dtype=torch.float64)
        axes.scatter(*model.process.corrupt(x0, t[:1], RandomStream(0)).T, s=1)
        axes.quiver(*points.T, *denoiser(points, t).as_target("score", model.process.schedule).T)
        axes.set(title=f"b / a = {sigma}", **AXES_STYLE)
    save_figure("score")


def plot_bound_by_step(model: Model, data: np.ndarray) -> None:
    axes = plt.subplots(figsize=(6, 3))[1]
    axes.plot(
        compute_sigmas(model.process.times[2:]),
        model.score(data, exact=True).per_step,
        linewidth=0.7,
    )
    axes.set(xscale="log", xlabel="noise, b / a", ylabel="bits/dim in the step")
    axes.set_title("The terms of the bound, for the two moons")
    save_figure("bound")


def plot_schedules() -> None:
    left, right = plt.subplots(1, 2, figsize=(9, 3))[1]
    for create_schedule in (Schedule.linear, Schedule.cosine, Schedule.sigmoid, Schedule.geometric):
        times = create_schedule().times[1:]
        left.plot(times.sigmoid(), label=create_schedule.__name__)
        right.plot(times)
    left.set(xlabel="step", ylabel="signal, a²")
    right.set(xlabel="step", ylabel="log-SNR, λ")
    left.legend(frameon=False)
    save_figure("schedules")


def plot_kernels(size: int = 24) -> None:
    clusters = torch.eye(4)[torch.arange(size) % 4] + 0.1 * torch.randn(size, 4)
    named = {
        "uniform": Uniform(size),
        "absorbing": Absorbing(size),
        "ordinal": Ordinal(size),
        "embedding (4 clusters)": Embedding(clusters, neighbours=4),
    }
    for axes, (name, kernel) in zip(
        plt.subplots(1, 4, figsize=(10, 2.9))[1], named.items(), strict=True
    ):
        rows = kernel.row(torch.arange(size)[None], torch.tensor([0]), torch.tensor([400]))[0]
        axes.imshow(rows.sqrt(), cmap="Blues", vmin=0, vmax=0.8)
        axes.set(
            title=name, xlabel="symbol at step 400", ylabel="clean symbol", xticks=[], yticks=[]
        )
    save_figure("kernels")


if __name__ == "__main__":
    plt.rcParams["figure.constrained_layout.use"] = True
    torch.manual_seed(0)
    moons = make_moons(10_000, noise=0.05, random_state=0)[0]
    trained = backdrift.train(moons, steps=1500, device="cpu")
    with torch.no_grad():
        plot_trajectories(trained, trained.codec.encode(moons[:1500]))
        plot_score_field(trained, trained.codec.encode(moons[:1500]))
    plot_bound_by_step(trained, moons[:1000])
    plot_schedules()
    plot_kernels()
