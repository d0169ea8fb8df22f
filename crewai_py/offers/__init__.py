"""Tools, agents, crews and flows as a server offers them, whatever the protocol."""

from __future__ import annotations

from typing import Any

from crewai_py.agent import Agent
from crewai_py.crew import Crew
from crewai_py.flow.base import Flow
from crewai_py.offers.base import Offer, Setting
from crewai_py.offers.crews import AgentOffer, CrewOffer
from crewai_py.offers.flows import FlowOffer


def offer_of(target: Any, setting: Setting) -> Offer | None:
    if isinstance(target, Crew):
        return CrewOffer(target, setting)
    if isinstance(target, Agent):
        return AgentOffer(target, setting)
    if isinstance(target, Flow) or (isinstance(target, type) and issubclass(target, Flow)):
        return FlowOffer(target, setting)
    return None
