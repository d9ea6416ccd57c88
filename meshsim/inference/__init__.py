"""Serving transformers: the steady state of a plan on a cluster, and which plan is best."""

from meshsim.inference.memory import Memory
from meshsim.inference.ranking import Ranking
from meshsim.inference.searching import search
from meshsim.inference.serving import Serving, serve
from meshsim.models.parallelism import Parallelism
from meshsim.models.software import Software

__all__ = ["Memory", "Parallelism", "Ranking", "Serving", "Software", "search", "serve"]
