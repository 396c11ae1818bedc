"""Import and export of Paraver traces, the format that the Extrae tracer writes.

A trace is three files: the .prv has the records, the .pcf names the event types, and the .row names
the nodes. Start at importing.py or exporting.py. trace.py reads the records, and labels.py the
names. transfers.py imports the messages and collective operations, and transfer_records.py exports
them.
"""
