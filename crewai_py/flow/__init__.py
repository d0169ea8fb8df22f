"""Flows: steps of plain Python, joined by what each one listens for.

base             `Flow`, the class that users subclass
graph            the decorators, the graph that they declare, and which steps run next
flow_run         a kickoff, a wave, a resume and a fork: start here
state            where `flow.state` comes from, and each step's own draft of it
merging          how the changes of a wave's steps go into the state
containers       the parts of a container, paths to it, and changes to it
packing          values and changes as JSON, for the journal
changes_by_path  the first release's form of changes, which is only read
outputs          what a run returns
diagram          what a flow's picture shows, and that as Mermaid's text
layout           where its boxes, labels and arrows go
plot             the picture as an HTML file
"""

from crewai_py.flow.base import Flow
from crewai_py.flow.graph import and_, listen, or_, router, start
from crewai_py.flow.merging import Merge
from crewai_py.flow.outputs import FlowOutput, StepTrace

__all__ = ["Flow", "FlowOutput", "Merge", "StepTrace", "and_", "listen", "or_", "router", "start"]
