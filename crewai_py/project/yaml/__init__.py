"""Reads the YAML that people write by hand.

The one invariant: a document gives what PyYAML's `safe_load` gives, or is refused with its line
and the fix. So where PyYAML departs from the YAML specification, we follow PyYAML.
"""
