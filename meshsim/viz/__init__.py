"""Plots, on matplotlib.

Each function takes `ax=` and returns the axes that it drew on. None calls `show`, or needs a
display. Large inputs are summarised, and a note under the plot says how. `explore` has
plots with controls, for notebooks.
"""

from meshsim.viz import explore
from meshsim.viz.blocks import sharding
from meshsim.viz.breakdowns import breakdown
from meshsim.viz.calibrations import calibration
from meshsim.viz.colors import device_color
from meshsim.viz.curves import bandwidth_by_size, time_by_size
from meshsim.viz.fronts import front
from meshsim.viz.grids import layout, mesh
from meshsim.viz.heatmaps import heatmap, traffic
from meshsim.viz.live_memory import memory
from meshsim.viz.networks import link_load, topology
from meshsim.viz.reshard_plans import reshard
from meshsim.viz.rooflines import roofline
from meshsim.viz.schedules import animate, schedule
from meshsim.viz.timelines import timeline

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
    "roofline",
    "schedule",
    "sharding",
    "time_by_size",
    "timeline",
    "topology",
    "traffic",
]
