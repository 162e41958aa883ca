"""Record each method's time and quality, and show them as a table, speedups and a plot."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter


class Result(NamedTuple):
    """Seconds, and a value for each of the table's metrics. Lower is better."""

    seconds: float
    metrics: tuple[float, ...]


class ResultTable:
    """Prints a Markdown row for each result as it is added."""

    def __init__(
        self, title: str, metric_names: list[str], *note_names: str, time_label: str = "Seconds"
    ) -> None:
        self.title = title
        self.metric_names = metric_names
        self.time_label = time_label
        self.results: dict[str, list[Result]] = defaultdict(list)
        columns = [title, time_label, *metric_names, *note_names]
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")

    def add_row(
        self, name: str, seconds: float, metrics: Sequence[float], *notes: object
    ) -> Result:
        self.results[name].append(Result(seconds, tuple(metrics)))
        cells = [name, f"{seconds:.3g}", *(f"{value:.4g}" for value in metrics), *map(str, notes)]
        print(f"| {' | '.join(cells)} |", flush=True)
        return self.results[name][-1]

    def print_speedups(self, name: str, baseline_name: str, baseline: Result) -> None:
        """Print how much sooner a measured result matched each metric, without interpolation."""
        print(f"\n{name} matches {baseline_name}:\n")
        for index, target in enumerate(baseline.metrics):
            times = [run.seconds for run in self.results[name] if run.metrics[index] <= target]
            speedup = f"{baseline.seconds / min(times):.1f} times sooner" if times else "not at all"
            print(f"- {self.metric_names[index]}: {speedup}")

    def save_plot(self, path: Path | None) -> None:
        if path is None:
            return
        metric_count = len(self.metric_names)
        figure = Figure(figsize=(1 + 4 * metric_count, 3.2), layout="constrained")
        for index, axes in enumerate(figure.subplots(1, metric_count, squeeze=False)[0]):
            for name, results in self.results.items():
                points = sorted((result.seconds, result.metrics[index]) for result in results)
                axes.loglog(*zip(*points, strict=True), "o-", label=name)
            axes.set(xlabel=self.time_label, ylabel=self.metric_names[index])
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(_DecimalLogFormatter(minor_thresholds=(2, 0.5)))
        figure.axes[0].legend(fontsize="small")
        figure.suptitle(self.title)
        figure.savefig(path, dpi=100)


class _DecimalLogFormatter(LogFormatter):
    """Labels the ticks that matplotlib would, as plain decimals."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""
