"""Reading, comparing and modelling stored results. Nothing in this package starts MPI.

Start with `loading`, which reads any result file into data frames. `jobs` holds the job table, and
`comparison` computes statistics over it. `traces` analyses the bursts and power of single runs, and
`report` draws all of these. `formats` imports and exports other programs' files, and `models`
predicts costs and advises on protection.
"""
