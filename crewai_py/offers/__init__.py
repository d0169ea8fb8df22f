"""Tools, agents, crews and flows as a server offers them, whatever the protocol."""

from __future__ import annotations

from typing import Any

from crewai_py.agent import Agent
from crewai_py.crew import Crew
from crewai_py.flow.base import Flow
from crewai_py.offers.base import Offer, Setting
from crewai_py.offers.crews import AgentOffer, CrewOffer
from crewai_py.offers.flows import FlowOffer


def offer_of(thing: Any, setting: Setting) -> Offer | None:
    if isinstance(thing, Crew):
        return CrewOffer(thing, setting)
    if isinstance(thing, Agent):
        return AgentOffer(thing, setting)
    if isinstance(thing, Flow) or (isinstance(thing, type) and issubclass(thing, Flow)):
        return FlowOffer(thing, setting)
    return None
