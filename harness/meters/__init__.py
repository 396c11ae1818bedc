"""Meters that read a node's energy, power, temperatures, fan speeds and CPU load.

Start with base.py, which defines a meter. Each kind of meter has a module with a `discover`
function. sampler.py polls the meters, and sample_log.py defines the format of the raw samples,
which the package `energy` converts to joules.
"""
