"""Fault injection: losing ranks on purpose, to test and measure a solver's recovery.

schedule.py parses which ranks are lost and when. injection.py injects those faults into a running
solve, and logs every loss.
"""
