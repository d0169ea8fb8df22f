"""The tools that come in the box. Import them from `crewai_py.tools`."""
