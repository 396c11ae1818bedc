"""Sampling and control of whole nodes, independently of MPI.

Start with measure.py and monitor.py, which implement the commands of those names. agents.py and
session_agent.py run samplers in separate processes, and sampling.py ensures one sampler per node.
limits.py sets frequencies and power caps, and echo.py detects unresponsive hosts.
"""
