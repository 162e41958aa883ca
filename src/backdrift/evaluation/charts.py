"""Pictures for the report, as data URIs."""

import base64
import io
from collections.abc import Callable, Sequence

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from backdrift.serialization.history import ValidationRecord


def encode_data_uri(save: Callable[..., object]) -> str:
    """Return the PNG that `save(file, format="png")` writes, as a data URI."""
    buffer = io.BytesIO()
    save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def render_chart(draw: Callable[[Axes], object], **axes_properties: str) -> str:
    """Return the data URI of what `draw` plots, with properties such as `xlabel`."""
    figure = Figure((5, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    draw(axes)
    axes.set(**axes_properties)
    axes.spines[["top", "right"]].set_visible(False)
    return encode_data_uri(figure.savefig)


def plot_training_curves(history: Sequence[ValidationRecord]) -> str:
    """Plot the training loss and the validation loss against the step."""
    steps, _, training_losses, validation_losses = np.array(history, dtype=float).T

    def draw_curves(axes: Axes) -> None:
        axes.plot(steps, training_losses, ".-", label="training")
        axes.plot(steps, validation_losses, ".-", label="held out, averaged weights")
        axes.legend(frameon=False)

    return render_chart(draw_curves, xlabel="step", ylabel="loss")


def plot_bound_by_noise(per_step: np.ndarray, sigmas: np.ndarray | None) -> str:
    """Plot the bound's cumulative sum, in which the noise of single steps averages out.

    Args:
        per_step: The bits per dimension of each step from the second on, shape (steps,).
        sigmas: The noise level of each of those steps; None to plot against the step.
    """
    positions = np.arange(len(per_step)) + 2 if sigmas is None else sigmas
    x_axis = {"xlabel": "step"} if sigmas is None else {"xlabel": "noise σ", "xscale": "log"}
    return render_chart(
        lambda axes: axes.plot(positions, per_step.cumsum()), ylabel="bits/dim up to here", **x_axis
    )
