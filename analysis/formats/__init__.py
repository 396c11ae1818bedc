"""Importers and exporters for the file formats of other programs.

Start at conversion.py, which sends the `import` and `export` commands to the module or package of
each format. The package `text` has the parsing that the importers share.
"""
