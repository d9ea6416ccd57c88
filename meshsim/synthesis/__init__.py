"""Synthesis: a schedule made for one network and one size."""

from meshsim.synthesis.search import synthesize

__all__ = ["synthesize"]
