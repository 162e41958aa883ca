"""Gaussian and categorical diffusion models: train, sample, score and inpaint."""

from backdrift.runtime.errors import InputError, TrainingError
lazy from backdrift.api.demo import demo
lazy from backdrift.api.loading import load
lazy from backdrift.api.training import train, train_classifier

# Lazy, so that `backdrift --help` does not import torch.
lazy from backdrift.categorical import CategoricalDiffusion
lazy from backdrift.gaussian import GaussianDiffusion, Schedule
lazy from backdrift.model import Model
lazy from backdrift.sampling.scores import Score

__all__ = [
    "CategoricalDiffusion",
    "GaussianDiffusion",
    "InputError",
    "Model",
    "Schedule",
    "Score",
    "TrainingError",
    "demo",
    "load",
    "train",
    "train_classifier",
]
