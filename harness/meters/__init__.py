"""Sensors of energy, power, temperature, fan speed and utilisation: one module for each kind."""
