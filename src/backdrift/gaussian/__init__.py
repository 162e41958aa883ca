"""The maths of Gaussian diffusion."""

from backdrift.gaussian.decoder import Levels
from backdrift.gaussian.diffusion import GaussianDiffusion
from backdrift.gaussian.editing import edit, invert, slerp
from backdrift.gaussian.likelihood import (
    consistency_bound,
    ode_log_likelihood,
    with_analytic_variance,
)
from backdrift.gaussian.predictions import Estimate
from backdrift.gaussian.schedules import CLEAN, Schedule

__all__ = [
    "CLEAN",
    "Estimate",
    "GaussianDiffusion",
    "Levels",
    "Schedule",
    "consistency_bound",
    "edit",
    "invert",
    "ode_log_likelihood",
    "slerp",
    "with_analytic_variance",
]
