"""The job table, which has a row for each job of runs, campaigns, published data or scheduler logs.

Start with `schema`, which defines the columns, and `dataset`, which reads and writes the table.
`selection` decides which jobs a statistic or a model may pool. docs/reference/formats.md describes
the columns for users.
"""
