"""Adapt a classifier to the signature that classifier guidance calls."""

from torch import Tensor, nn


class LabelLogProbability(nn.Module):
    """Compute log p(label | x_t) from a network that returns class logits.

    Args:
        inner: Called as `inner(x, time, None)`; returns logits of shape (batch, classes).
        time_scale: Multiplies the process's time, to bring it to the range that `inner` expects.
    """

    def __init__(self, inner: nn.Module, time_scale: float = 1.0) -> None:
        super().__init__()
        self.inner = inner
        self.time_scale = time_scale

    def forward(self, x: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        """Return the float32 log-probability of each of `labels`, shape (batch,)."""
        logits: Tensor = self.inner(x, self.time_scale * time, None)
        return logits.float().log_softmax(1).gather(1, labels[:, None])[:, 0]
