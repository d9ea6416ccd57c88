"""Models: an architecture, and the operations of its layers under a plan."""

from meshsim.models.attention_blocks import GroupedAttention, LatentAttention, LinearAttention
from meshsim.models.blocks import MLP, Experts, Layer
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
