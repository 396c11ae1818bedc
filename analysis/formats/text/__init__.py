"""Parsing that the importers share: delimited tables, times, and quantities with units.

The parsers accept the variations that spreadsheets and site settings introduce. Start at
reading.py, whose `ImportContext` every importer uses to report what it could not read.
"""
