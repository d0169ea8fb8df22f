"""Parsers for what models really write. They do no I/O."""
