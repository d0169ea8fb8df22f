"""What a server offers: each tool, agent, crew or flow, with a schema and a way to run it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from crewai_py._checks import as_list, expect, expect_text
from crewai_py._keywords import suggestion
from crewai_py.agent import Agent
from crewai_py.crew import Crew
from crewai_py.errors import ConfigError
from crewai_py.flow.base import Flow
from crewai_py.mcp.server.offers.base import Offer, Setting
from crewai_py.mcp.server.offers.crews import AgentOffer, CrewOffer
from crewai_py.mcp.server.offers.flows import FlowOffer
from crewai_py.mcp.server.offers.tools import ToolOffer
from crewai_py.tools.base import Tool, as_tools

RESUME = "resume_run"
"""The name of the server's own tool."""

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


def offers_of(things: Any, descriptions: Mapping[str, str], setting: Setting) -> dict[str, Offer]:
    """By name, in the order given."""
    named = isinstance(things, Mapping)
    pairs = things.items() if named else [(None, each) for each in as_list(things, "MCPApp()")]
    offers: dict[str, Offer] = {}
    for name, thing in pairs:
        offer = _offer(thing, setting)
        offer.name = _checked_name(name if named else offer.name, offers, thing)
        offer.check()
        offers[offer.name] = offer
    if not offers:
        raise ConfigError("MCPApp() has nothing to serve. Give it tools, agents, crews or flows.")
    expect(isinstance(descriptions, Mapping), "descriptions=", "a dict by name", descriptions)
    for name, description in descriptions.items():
        if name not in offers:
            hint = suggestion(str(name), offers)
            raise ConfigError(f"descriptions= names {name!r}, which is not served. {hint}")
        expect_text(description, f"descriptions[{name!r}]", required=True)
        offers[name].description = description
    return offers


def _offer(thing: Any, setting: Setting) -> Offer:
    if isinstance(thing, Crew):
        return CrewOffer(thing, setting)
    if isinstance(thing, Agent):
        return AgentOffer(thing, setting)
    if isinstance(thing, Flow) or (isinstance(thing, type) and issubclass(thing, Flow)):
        return FlowOffer(thing, setting)
    is_function = callable(thing) and (not isinstance(thing, type) or issubclass(thing, Tool))
    ok = is_function or (hasattr(thing, "as_tool") and not isinstance(thing, type))
    wanted = "tools, functions, agents, crews and flows (wrap anything else in a function)"
    expect(ok, "MCPApp()", wanted, thing)
    return ToolOffer(as_tools([thing], "MCPApp()")[0], setting)


def _checked_name(name: object, taken: Mapping[str, Offer], thing: object) -> str:
    fix = 'Name each in a dict: MCPApp({"research": ...}).'
    if not name:
        raise ConfigError(f"A {type(thing).__name__} needs a name to be served by. {fix}")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(
            f"{name!r} cannot name an MCP tool. Use up to 128 ASCII letters, digits, _, - and dots."
        )
    if name in taken or name == RESUME:
        raise ConfigError(f"Two of the server's tools would be named {name!r}. {fix}")
    return name
