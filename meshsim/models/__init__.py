"""Models: an architecture, and the operations of its layers under a plan."""

from meshsim.models.blocks import (
    MLP,
    Experts,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
)
from meshsim.models.catalogue import model, model_names
from meshsim.models.transformer import Transformer

__all__ = [
    "MLP",
    "Experts",
    "GroupedAttention",
    "LatentAttention",
    "Layer",
    "LinearAttention",
    "Transformer",
    "model",
    "model_names",
]
