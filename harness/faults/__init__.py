"""Fault injection: losing ranks and flipping bits, to test and measure a solver's recovery.

schedule.py parses which faults occur and when. injection.py injects them into a running solve, and
logs every loss. flips.py flips a bit, and has the records of silent errors.
"""
