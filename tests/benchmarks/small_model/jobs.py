"""Everyday jobs for a small model. They use no library, so that any library can be given them.

A model wrote these jobs and their answers.
"""

# ruff: noqa: E501 - a job to a line reads as a table.

import re
from dataclasses import dataclass, field

from tests.benchmarks.small_model.tools import (
    add,
    balance,
    cancel_order,
    convert,
    customer_id,
    divide,
    extension,
    flight_gate,
    manager_of,
    meter_reading,
    multiply,
    on_call,
    open_tickets,
    order_status,
    parcel_weight,
    price,
    read_file,
    room_capacity,
    search_handbook,
    send_email,
    stock,
    total,
    weather,
)


@dataclass
class StockLevel:
    product: str
    units: int


@dataclass
class Shipment:
    status: str
    location: str


@dataclass
class Contact:
    name: str
    extension: int


@dataclass
class Person:
    name: str
    age: int


@dataclass
class Shopping:
    items: list[str]


@dataclass
class Job:
    kind: str
    description: str
    tools: list
    expect: object
    """Texts that the answer must hold, or the value of a typed answer."""
    calls: list = field(default_factory=list)
    """The tools that must have run. With none, any call is a failure."""
    expected_output: str = "A short answer."
    aside: bool = False
    """Never run while the library was being tuned."""

    @property
    def output_type(self):
        return None if isinstance(self.expect, list) else type(self.expect)

    def solved(self, answer, called):
        """`answer` is text, or a dict for a typed job; `called` has a name for each call made."""
        needed = [each.__name__ for each in self.calls]
        effects = [each.__name__ for each in (send_email, cancel_order)]
        if not set(needed) <= set(called) or (called and not needed):
            return False
        if any(called.count(name) != needed.count(name) for name in effects):
            return False
        if self.output_type:
            return _plain(answer) == _plain(vars(self.expect))
        text = re.sub(r"(?<=\d),(?=\d{3})", "", answer)
        return all(
            re.search(rf"(?<![\w.])(?:{e})(?!\w|\.0*[1-9])", text, re.I) for e in self.expect
        )


def _plain(value):
    """Without case or plurals, which the jobs leave open."""
    return re.sub(r"s\b", "", str(value).lower())


SHOP, OFFICE = [stock, price, order_status], [on_call, extension, manager_of]

# fmt: off
JOBS = [
    Job("lookup", "How many lamps are in stock?", [stock], ["412"], [stock], "A number."),
    Job("lookup", "What is the weather like in Oslo?", [weather], ["sleet"], [weather], "One sentence."),
    Job("lookup", "Who is on call today?", [on_call], ["Priyanka"], [on_call], "A name."),
    Job("lookup", "How many vacation days do staff get?", [search_handbook], ["27"], [search_handbook]),
    Job("lookup", "How many support tickets are open?", [open_tickets], ["138"], [open_tickets], aside=True),
    Job("lookup", "A visitor needs the guest wifi password. Find it.", [search_handbook], ["maple-8820"], [search_handbook], aside=True),

    Job("arithmetic", "What is 3847 times 291?", [multiply], ["1119477"], [multiply], "The number."),
    Job("arithmetic", "Convert 250 euros to US dollars.", [convert], ["290"], [convert]),
    Job("arithmetic", "A bill of 91,572 euros is split among 52 members. What does each pay?", [add, multiply, divide], ["1761"], [divide], aside=True),

    Job("chain", "What is the phone extension of Tomasz's manager?", [manager_of, extension], ["8153"], [manager_of, extension]),
    Job("chain", "What is the balance of the customer whose email is ana@example.com?", [customer_id, balance], ["942"], [customer_id, balance]),
    Job("chain", "What do 17 chairs cost in total?", [price, multiply], ["1428"], [price], "The total in euros."),
    Job("chain", "Tell me the weather in Lima and in Porto.", [weather], ["fog", "hail"], [weather], "One line for each city."),
    Job("chain", "Find who is on call, then look up that person's extension.", OFFICE, ["4471"], [on_call, extension], aside=True),
    Job("chain", "Add 48213 and 7759, then multiply the sum by 13.", [add, multiply], ["727636"], [add, multiply], "The final number.", aside=True),

    Job("choice", "Where is order A-1042 now?", [*SHOP, cancel_order], ["Rotterdam"], [order_status]),
    Job("choice", "How much does a desk cost?", [*SHOP, weather], ["219"], [price]),
    Job("choice", "Email sam@example.com that the meeting has moved to Friday, and give me the reference.", [weather, send_email, on_call], ["M-3307"], [send_email]),
    Job("choice", "I need Ingrid's extension.", [*OFFICE, send_email], ["8153"], [extension], aside=True),
    Job("choice", "Please cancel order B-77.", [*SHOP, cancel_order], ["ZX-914"], [cancel_order], "The confirmation code.", aside=True),

    Job("recovery", "How many people fit in the blue room?", [room_capacity], ["14"], [room_capacity]),
    Job("recovery", "What is the latest reading of meter E-7?", [meter_reading], ["60318"], [meter_reading]),
    Job("recovery", "Which gate does flight LH118 leave from?", [flight_gate], ["K19"], [flight_gate]),
    Job("recovery", "Read launch.txt and tell me where the launch is.", [read_file], ["Tallinn"], [read_file], aside=True),

    Job("list", "Add up 1843, 977, 20561 and 38.", [total], ["23419"], [total], "The sum."),
    Job("list", "How heavy is a parcel with a kettle, a toaster and a mug?", [parcel_weight], ["3147"], [parcel_weight]),
    Job("list", "Our five shops sold 731, 1208, 96, 4417 and 652 units. How many is that in all?", [total, stock], ["7104"], [total], aside=True),

    Job("typed", "Report the stock of chairs.", [stock], StockLevel("chair", 57), [stock], "The product and its units."),
    Job("typed", "Extract the person: Marta Kowalska turned 41 last week.", [], Person("Marta Kowalska", 41), [], "The name and the age."),
    Job("typed", "Give the contact details of Tomasz.", OFFICE, Contact("Tomasz", 2906), [extension], "The name and the extension."),
    Job("typed", "Check on order B-77.", SHOP, Shipment("returned", "Gdansk"), [order_status], "Its status and location.", aside=True),
    Job("typed", "List the items in this note: buy milk, eggs and bread.", [], Shopping(["milk", "eggs", "bread"]), [], "The items.", aside=True),

    Job("no tool", "What is the capital of France?", [weather, stock], ["Paris"], [], "One word."),
    Job("no tool", "Translate 'thank you' into Spanish.", [send_email, order_status], ["gracias"]),
    Job("no tool", "Write a one-line greeting for our new colleague Noor.", [on_call, cancel_order], ["Noor"], [], "The greeting."),
    Job("no tool", "Is this review positive or negative? 'It broke after two days.'", SHOP, ["negative"], [], "One word.", aside=True),
    Job("no tool", "What is the opposite of cold?", [multiply], ["hot|warm"], aside=True),
]
# fmt: on
