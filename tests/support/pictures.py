"""Flows of any shape, and what their Mermaid text says."""

import re
from typing import Literal

from crewai_py import Flow
from crewai_py.flow import listen, router, start


def flow_of(*steps):
    """Each step is its name, its trigger and, for a router, its labels. The first one starts."""
    methods = {}
    for name, trigger, *labels in steps:

        def method(self): ...

        method.__annotations__["return"] = Literal[tuple(labels)] if labels else None
        if trigger is None or not methods:
            start()(method)
        if trigger is not None:
            (router if labels else listen)(trigger)(method)
        methods[name] = method
    return type("Drawn", (Flow,), methods)


def arrows(flow):
    """The source, label and target of each edge in `flow.mermaid()`."""

    def plain(text):
        return re.sub(r"#(\d+);", lambda found: chr(int(found[1])), text)

    text = flow.mermaid()
    nodes = re.findall(r'^ +(s\d+)[^ "]+"([^"]*)"[^ "]+$', text, re.M)
    names = {node: plain(name).strip() for node, name in nodes}
    edges = re.findall(r'^ +(s\d+) (?:-->|-\. "([^"]*)" \.->) (s\d+)$', text, re.M)
    return {(names[source], plain(label), names[target]) for source, label, target in edges}
