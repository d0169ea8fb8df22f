"""Everyday jobs for a small model. They use no library, so that any library can be given them.

A model wrote these jobs and their answers.
"""

# ruff: noqa: E501 - a job to a line reads as a table.

import re
from dataclasses import dataclass, field

from tests.benchmarks.small_model.tools import (
    add,
    balance,
    book_room,
    cancel_order,
    convert,
    customer_id,
    desk_of,
    divide,
    extension,
    flight_gate,
    floor_of,
    invoice_total,
    lead_time,
    manager_of,
    meter_reading,
    multiply,
    on_call,
    open_tickets,
    opening_hours,
    order_status,
    parcel_weight,
    price,
    read_file,
    room_capacity,
    salary,
    sales,
    search_handbook,
    sell,
    send_email,
    shelf_count,
    stock,
    supplier,
    tax_rate,
    total,
    visitors,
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
        effects = [each.__name__ for each in (send_email, cancel_order, book_room, sell)]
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
    Job("lookup", "How many support tickets are open?", [open_tickets], ["138"], [open_tickets]),
    Job("lookup", "A visitor needs the guest wifi password. Find it.", [search_handbook], ["maple-8820"], [search_handbook]),

    Job("arithmetic", "What is 3847 times 291?", [multiply], ["1119477"], [multiply], "The number."),
    Job("arithmetic", "Convert 250 euros to US dollars.", [convert], ["290"], [convert]),
    Job("arithmetic", "A bill of 91,572 euros is split among 52 members. What does each pay?", [add, multiply, divide], ["1761"], [divide]),

    Job("chain", "What is the phone extension of Tomasz's manager?", [manager_of, extension], ["8153"], [manager_of, extension]),
    Job("chain", "What is the balance of the customer whose email is ana@example.com?", [customer_id, balance], ["942"], [customer_id, balance]),
    Job("chain", "What do 17 chairs cost in total?", [price, multiply], ["1428"], [price], "The total in euros."),
    Job("chain", "Tell me the weather in Lima and in Porto.", [weather], ["fog", "hail"], [weather], "One line for each city."),
    Job("chain", "Find who is on call, then look up that person's extension.", OFFICE, ["4471"], [on_call, extension]),
    Job("chain", "Add 48213 and 7759, then multiply the sum by 13.", [add, multiply], ["727636"], [add, multiply], "The final number."),

    Job("choice", "Where is order A-1042 now?", [*SHOP, cancel_order], ["Rotterdam"], [order_status]),
    Job("choice", "How much does a desk cost?", [*SHOP, weather], ["219"], [price]),
    Job("choice", "Email sam@example.com that the meeting has moved to Friday, and give me the reference.", [weather, send_email, on_call], ["M-3307"], [send_email]),
    Job("choice", "I need Ingrid's extension.", [*OFFICE, send_email], ["8153"], [extension]),
    Job("choice", "Please cancel order B-77.", [*SHOP, cancel_order], ["ZX-914"], [cancel_order], "The confirmation code."),

    Job("recovery", "How many people fit in the blue room?", [room_capacity], ["14"], [room_capacity]),
    Job("recovery", "What is the latest reading of meter E-7?", [meter_reading], ["60318"], [meter_reading]),
    Job("recovery", "Which gate does flight LH118 leave from?", [flight_gate], ["K19"], [flight_gate]),
    Job("recovery", "Read launch.txt and tell me where the launch is.", [read_file], ["Tallinn"], [read_file]),

    Job("list", "Add up 1843, 977, 20561 and 38.", [total], ["23419"], [total], "The sum."),
    Job("list", "How heavy is a parcel with a kettle, a toaster and a mug?", [parcel_weight], ["3147"], [parcel_weight]),
    Job("list", "Our five shops sold 731, 1208, 96, 4417 and 652 units. How many is that in all?", [total, stock], ["7104"], [total]),

    Job("typed", "Report the stock of chairs.", [stock], StockLevel("chair", 57), [stock], "The product and its units."),
    Job("typed", "Extract the person: Marta Kowalska turned 41 last week.", [], Person("Marta Kowalska", 41), [], "The name and the age."),
    Job("typed", "Give the contact details of Tomasz.", OFFICE, Contact("Tomasz", 2906), [extension], "The name and the extension."),
    Job("typed", "Check on order B-77.", SHOP, Shipment("returned", "Gdansk"), [order_status], "Its status and location."),
    Job("typed", "List the items in this note: buy milk, eggs and bread.", [], Shopping(["milk", "eggs", "bread"]), [], "The items."),

    Job("no tool", "What is the capital of France?", [weather, stock], ["Paris"], [], "One word."),
    Job("no tool", "Translate 'thank you' into Spanish.", [send_email, order_status], ["gracias"]),
    Job("no tool", "Write a one-line greeting for our new colleague Noor.", [on_call, cancel_order], ["Noor"], [], "The greeting."),
    Job("no tool", "Is this review positive or negative? 'It broke after two days.'", SHOP, ["negative"], [], "One word."),
    Job("no tool", "What is the opposite of cold?", [multiply], ["hot|warm"]),

    Job("chain", "On which floor does Farid sit?", [desk_of, floor_of], ["6"], [desk_of, floor_of]),
    Job("chain", "How long does the supplier of our valves take to deliver?", [lead_time, supplier], ["19"], [supplier, lead_time]),
    Job("chain", "What does Lena earn in 12 months?", [salary, multiply], ["62820"], [salary]),
    Job("chain", "Who is the manager of Tomasz's manager?", OFFICE, ["Priyanka"], [manager_of]),
    Job("two parts", "What does a lamp cost, and how many are in stock?", SHOP, ["37", "412"], [price, stock]),
    Job("two parts", "When are the branches in Leeds and Bath open?", [opening_hours], ["8:15", "9:40"], [opening_hours]),
    Job("two parts", "Who is on call, and how many tickets are open?", [on_call, open_tickets, send_email], ["Priyanka", "138"], [on_call, open_tickets]),
    Job("two parts", "Do we have more chairs or more desks in stock? Give both numbers.", [stock], ["57", "23"], [stock]),
    Job("recovery", "How much is invoice 482?", [invoice_total], ["7316"], [invoice_total]),
    Job("recovery", "What were last month's sales in the south?", [sales], ["52975"], [sales]),
    Job("effect", "Count the jars on shelf B, sell 5 of them, and then count them again.", [shelf_count, sell], ["68"], [shelf_count, sell], "The new count."),
    Job("no tool", "Who wrote Hamlet?", [book_room, opening_hours], ["Shakespeare"]),

    Job("chain", "What is the lead time of the company that supplies gaskets?", [supplier, lead_time, price], ["33"], [supplier, lead_time], aside=True),
    Job("chain", "Find Lena's desk and tell me its floor.", [floor_of, desk_of, salary], ["2"], [desk_of, floor_of], aside=True),
    Job("chain", "What is the extension of Ingrid's manager?", OFFICE, ["4471"], [manager_of, extension], aside=True),
    Job("chain", "How much do 9 desks cost?", [price, multiply], ["1971"], [price], aside=True),
    Job("two parts", "Give me Farid's salary and his desk.", [salary, desk_of, send_email], ["4170", "D-31"], [salary, desk_of], aside=True),
    Job("two parts", "What are the extensions of Priyanka and Tomasz?", OFFICE, ["4471", "2906"], [extension], aside=True),
    Job("two parts", "What is the weather in Oslo, and where is order B-77?", [weather, order_status, cancel_order], ["sleet", "Gdansk"], [weather, order_status], aside=True),
    Job("recovery", "How many visitors came on 14 March 2026?", [visitors], ["2583"], [visitors], aside=True),
    Job("recovery", "What is the sales tax in Norway?", [tax_rate], ["26.5"], [tax_rate], aside=True),
    Job("effect", "Reserve the Aurora room for Monday.", [book_room, room_capacity, send_email], ["BK-6604"], [book_room], "The booking's number.", aside=True),
    Job("lookup", "When does the Bath shop close?", [opening_hours, sales], ["16:20|4:20"], [opening_hours], aside=True),
    Job("no tool", "How many legs does a spider have?", [sell, shelf_count], ["8|eight"], aside=True),
]
# fmt: on
