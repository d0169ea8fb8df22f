"""The common tools of `crewai_tools`, with their names and arguments, on the built-in ones."""
