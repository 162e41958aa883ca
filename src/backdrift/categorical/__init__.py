"""Diffusion over discrete states, for any transition kernel."""

from backdrift.categorical.autoregressive import Autoregression
from backdrift.categorical.d3pm import D3PM
from backdrift.categorical.diffusion import CategoricalDiffusion
from backdrift.categorical.embedding import Embedding, GraphWalk, cooccurrence_embeddings
from backdrift.categorical.kernel import Kernel
from backdrift.categorical.masked import ContinuousMaskedDiffusion, MaskedDiffusion
from backdrift.categorical.matrices import Matrices, Ordinal
from backdrift.categorical.redraw import Absorbing, Autoregressive, Bert, Blend, Uniform
from backdrift.categorical.tensors import PAD

__all__ = [
    "D3PM",
    "PAD",
    "Absorbing",
    "Autoregression",
    "Autoregressive",
    "Bert",
    "Blend",
    "CategoricalDiffusion",
    "ContinuousMaskedDiffusion",
    "Embedding",
    "GraphWalk",
    "Kernel",
    "MaskedDiffusion",
    "Matrices",
    "Ordinal",
    "Uniform",
    "cooccurrence_embeddings",
]
