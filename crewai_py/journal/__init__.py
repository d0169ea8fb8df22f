"""The journal: every run as a record."""
