"""Conversion of raw meter samples into joules per phase.

Read the modules from the bottom up: curve.py handles one sensor, node.py combines the sensors of
one node, and job.py sums the nodes and writes the results to the run file.
"""
