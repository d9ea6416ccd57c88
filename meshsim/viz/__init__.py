"""Plots, on matplotlib.

Each function takes `ax=` and returns the axes that it drew on. None calls `show`, or needs a
display. Large inputs are summarised, and a note under the plot says how. `explore` has
plots with controls, for notebooks.
"""

from meshsim.viz import explore
from meshsim.viz.blocks import sharding
from meshsim.viz.chunks import animate, schedule
from meshsim.viz.colors import device_color
from meshsim.viz.curves import bandwidth_by_size, time_by_size
from meshsim.viz.grids import layout, mesh
from meshsim.viz.matrices import heatmap, traffic
from meshsim.viz.measured import calibration
from meshsim.viz.networks import link_load, topology
from meshsim.viz.stages import reshard
from meshsim.viz.traces import memory, timeline
from meshsim.viz.training import breakdown, front

__all__ = [
    "animate",
    "bandwidth_by_size",
    "breakdown",
    "calibration",
    "device_color",
    "explore",
    "front",
    "heatmap",
    "layout",
    "link_load",
    "memory",
    "mesh",
    "reshard",
    "schedule",
    "sharding",
    "time_by_size",
    "timeline",
    "topology",
    "traffic",
]
