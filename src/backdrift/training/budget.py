"""How long training lasts."""

from dataclasses import dataclass

MIN_COMPILED_SECONDS = 180
MIN_COMPILED_STEPS = 30_000

MIN_COST_RATIO = 30
"""A job follows training only if training cost this many times as much."""


def is_affordable(job_cost: float, training_cost: float) -> bool:
    """Return whether a job after training would add little to its cost."""
    return 0 < MIN_COST_RATIO * job_cost <= training_cost


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever limit comes first.

    Attributes:
        reserved_steps: The cost of a job to follow. Time is left for it, once it is affordable.
    """

    steps: int | None = None
    seconds: float | None = None
    reserved_steps: float = 0

    def compute_progress(self, step: int, seconds: float) -> float:
        """Return the fraction of the budget that is spent."""
        if is_affordable(self.reserved_steps, step):
            seconds *= 1 + self.reserved_steps / step
        return max(
            step / self.steps if self.steps else 0, seconds / self.seconds if self.seconds else 0
        )

    @property
    def pays_for_compiling(self) -> bool:
        """Whether a GPU run is long enough to regain the time that `torch.compile` takes."""
        has_steps = self.steps is None or self.steps >= MIN_COMPILED_STEPS
        return has_steps and (self.seconds is None or self.seconds >= MIN_COMPILED_SECONDS)

    def describe(self) -> str:
        """Name the limits, as in "4,000 steps or 10 min"."""
        limits = [f"{self.steps:,} steps"] if self.steps else []
        if self.seconds:
            limits.append(f"{self.seconds / 60:g} min")
        return " or ".join(limits)
