"""The run: its gate, events, limits and results."""
