"""Export of a run's timeline for trace viewers, in the Perfetto and OTF2 formats.

Start at spans.py, which turns a run into the arrays of events that both writers use. Compiled
encoders in the package `kernels` write those arrays.
"""
