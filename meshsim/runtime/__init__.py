"""Per-rank programs: each rank is a thread, and exactly one runs at a time."""

from meshsim.runtime.buffers import LocalBuffers
from meshsim.runtime.communicator import Communicator
from meshsim.runtime.jax_shard_map import shard_map
from meshsim.runtime.launch import spmd
from meshsim.runtime.rendezvous import create_world
from meshsim.runtime.requests import Request

__all__ = ["Communicator", "LocalBuffers", "Request", "create_world", "shard_map", "spmd"]
