"""Flows: steps of plain Python, joined by what each one listens for."""

from crewai_py.flow.base import Flow
from crewai_py.flow.merging import Merge
from crewai_py.flow.outputs import FlowOutput, StepTrace
from crewai_py.flow.triggers import and_, listen, or_, router, start

__all__ = ["Flow", "FlowOutput", "Merge", "StepTrace", "and_", "listen", "or_", "router", "start"]
