"""Losing ranks on purpose."""
