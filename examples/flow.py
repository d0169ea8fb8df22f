"""A flow: two steps side by side, then an agent in a loop. Set MODEL to use a real model."""

import os
from dataclasses import dataclass, field

from crewai_py import Agent, Flow
from crewai_py.flow import and_, listen, or_, router, start
from crewai_py.testing import MockLLM

llm = os.environ.get("MODEL") or MockLLM(
    ["Our lamps cost only 12 euros, and we have as many as 412 of them.", "Lamps, 12 euros."]
)
writer = Agent("Copywriter", "Write very short adverts", llm=llm)


@dataclass
class Campaign:
    product: str = ""
    notes: list[str] = field(default_factory=list)
    drafts: list[str] = field(default_factory=list)


class Advert(Flow[Campaign]):
    @start()
    def check_price(self) -> None:
        self.state.notes.append("The price is 12 euros.")

    @start()
    def check_stock(self) -> None:
        self.state.notes.append("412 are in stock.")

    @listen(or_(and_(check_price, check_stock), "too_long"))
    def write(self) -> None:
        request = f"Write an advert for {self.state.product}. {' '.join(self.state.notes)}"
        if self.state.drafts:
            request += f" Use five words at most. This was too long: {self.state.drafts[-1]}"
        self.state.drafts.append(writer.kickoff(request).raw)

    @router(write)
    def measure(self) -> str:
        good_enough = len(self.state.drafts[-1]) <= 60 or len(self.state.drafts) == 3
        return "done" if good_enough else "too_long"

    @listen("done")
    def choose(self) -> str:
        return min(self.state.drafts, key=len)


print(Advert.mermaid(), Advert(verbose=True).kickoff({"product": "lamps"}), sep="\n")
