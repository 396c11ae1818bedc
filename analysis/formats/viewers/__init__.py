"""Export of a run's timeline for trace viewers, in the Perfetto and OTF2 formats.

Start at spans.py, which turns a run into the begin and end events that both writers use.
"""
