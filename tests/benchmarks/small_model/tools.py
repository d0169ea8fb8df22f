"""The jobs' tools. Their data is made up, so no model can know it."""

import re
from collections import Counter

STATE = Counter()
"""Cleared before each job."""


class Refusal(Exception):
    """Its message is meant for the model."""


def stock(product: str) -> int:
    """Units of a product in stock."""
    return {"lamp": 412, "chair": 57, "desk": 23}[product.lower().removesuffix("s")]


def price(product: str) -> float:
    """The price of one unit of a product, in euros."""
    return {"lamp": 37, "chair": 84, "desk": 219}[product.lower().removesuffix("s")]


def weather(city: str) -> str:
    """The weather in a city right now."""
    return {"oslo": "sleet, 3 C", "lima": "fog, 17 C", "porto": "hail, 11 C"}[city.lower()]


def order_status(order_id: str) -> dict:
    """Look up an order by its id."""
    orders = {"A-1042": ("held at customs", "Rotterdam"), "B-77": ("returned", "Gdansk")}
    return dict(zip(("status", "location"), orders[order_id], strict=True))


def on_call() -> str:
    """The engineer who is on call today."""
    return "Priyanka"


def open_tickets() -> int:
    """Count the open support tickets."""
    return 138


def extension(name: str) -> int:
    """An employee's phone extension."""
    return {"priyanka": 4471, "tomasz": 2906, "ingrid": 8153}[name.lower()]


def manager_of(name: str) -> str:
    """The name of an employee's manager."""
    return {"tomasz": "Ingrid", "ingrid": "Priyanka"}[name.lower()]


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return round(a * b, 6)


def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


def divide(dividend: float, divisor: float) -> float:
    """Divide one number by another."""
    return dividend / divisor


def total(numbers: list[int]) -> int:
    """The sum of a list of numbers."""
    return sum(numbers)


def parcel_weight(items: list[str]) -> str:
    """The weight of a parcel that holds these items."""
    grams = {"kettle": 1130, "toaster": 1675, "mug": 342}
    return f"{sum(grams[item.lower().removeprefix('a ')] for item in items)} grams"


def convert(amount: float, source: str, target: str) -> float:
    """Convert an amount between currencies, given by their three-letter codes."""
    per_euro = {"EUR": 1, "USD": 1.16, "SEK": 11.42}
    return round(amount / per_euro[source.upper()] * per_euro[target.upper()], 2)


def search_handbook(query: str) -> str:
    """Search the company's handbook."""
    if re.search("vacation|holiday|leave", query, re.IGNORECASE):
        return "Section 4: Staff get 27 days of paid vacation a year. Ask two weeks ahead."
    return "Section 9: The guest wifi password is maple-8820. It changes every quarter."


def customer_id(email: str) -> str:
    """Find a customer's id by their email address."""
    return {"ana@example.com": "C-5531"}[email]


def balance(customer_id: str) -> str:
    """The account balance of a customer."""
    if customer_id != "C-5531":
        raise Refusal("Not a customer id. Find the id first.")
    return "942 euros"


def room_capacity(room: str) -> int:
    """How many people a meeting room seats."""
    if room != "R-BLUE":
        raise Refusal(f"Unknown room {room!r}. Valid rooms are: R-BLUE, R-GREEN.")
    return 14


def flight_gate(flight: str) -> str:
    """The gate of a flight."""
    if flight != "LH2291":
        raise Refusal(f"Flight {flight} was renumbered. Use LH2291 instead.")
    return "K19"


def read_file(path: str) -> str:
    """Read a text file."""
    if path != "docs/launch.txt":
        raise Refusal(f"No such file: {path}. Did you mean docs/launch.txt?")
    return "The launch is in Tallinn."


def meter_reading(meter: str) -> str:
    """The latest reading of an electricity meter."""
    STATE["readings"] += 1
    if STATE["readings"] % 2:
        raise Refusal("The service is busy. Try again.")
    return "60318 kWh"


def send_email(to: str, text: str) -> str:
    """Send an email."""
    return f"Sent to {to}. The reference is M-3307."


def cancel_order(order_id: str) -> str:
    """Cancel an order for good."""
    return f"Order {order_id} is cancelled. The confirmation code is ZX-914."


def desk_of(employee: str) -> str:
    """The desk at which an employee sits."""
    return {"farid": "D-31", "lena": "D-08"}[employee.lower()]


def floor_of(desk: str) -> int:
    """The floor that a desk is on."""
    return {"D-31": 6, "D-08": 2}[desk]


def supplier(part: str) -> str:
    """The company that supplies a part."""
    return {"valve": "Brennholt", "gasket": "Oyelaran"}[part.lower().removesuffix("s")]


def lead_time(company: str) -> str:
    """How long a company takes to deliver."""
    return {"brennholt": "19 days", "oyelaran": "33 days"}[company.lower()]


def salary(employee: str) -> int:
    """An employee's monthly salary."""
    return {"farid": 4170, "lena": 5235}[employee.lower()]


def opening_hours(branch: str) -> str:
    """When a branch is open."""
    return {"leeds": "8:15 to 17:45", "bath": "9:40 to 16:20"}[branch.lower()]


def invoice_total(invoice: str) -> str:
    """The amount of an invoice."""
    if not re.fullmatch(r"INV-\d{5}", invoice):
        raise Refusal("Invoice numbers have the form INV-00123, with five digits.")
    return {"INV-00482": "7316 euros"}[invoice]


def visitors(day: str) -> int:
    """How many people visited the museum on a day."""
    if not re.fullmatch(r"\d\d/\d\d/\d{4}", day):
        raise Refusal("Write the day as DD/MM/YYYY.")
    return {"14/03/2026": 2583}[day]


def sales(region: str) -> int:
    """Last month's sales in a region."""
    if region not in ("N", "S"):
        raise Refusal("The region must be 'N' for north or 'S' for south.")
    return {"N": 86140, "S": 52975}[region]


def tax_rate(country: str) -> str:
    """The rate of sales tax in a country."""
    if country != "NO":
        raise Refusal("Give the country's two-letter code, such as SE for Sweden.")
    return "26.5 percent"


def book_room(room: str, day: str) -> str:
    """Book a meeting room for a day."""
    return f"{room} is booked for {day}. The booking is BK-6604."


def shelf_count(shelf: str) -> int:
    """Count the jars on a shelf."""
    return 73 - STATE["sold"]


def sell(shelf: str, jars: int) -> str:
    """Sell jars from a shelf."""
    STATE["sold"] += jars
    return "Sold."
