"""CrewAI's flows: one shared state, which outlasts a kickoff, on the core's order of steps."""
