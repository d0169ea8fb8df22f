"""Bridges to outside services, a subpackage for each."""
