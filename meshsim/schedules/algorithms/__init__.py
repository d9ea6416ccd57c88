"""One file for each algorithm, which turns a request into a Schedule. Start with ring.py.

They are written in the words of ../patterns.py. Two files are no algorithm: phases.py gets the
other collectives from one that spreads data out, and grid.py serves torus.py and hierarchical.py.
"""
