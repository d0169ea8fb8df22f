"""Teams of AI agents, on the standard library alone."""
