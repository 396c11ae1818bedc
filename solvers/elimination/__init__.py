"""The building blocks of LU and IMe: scaling, panel factorisation, row swaps and updates.

Start with `pipeline.pyx`, whose methods are the steps that the loops in `methods/` call.
"""
