"""The words by which a result says which work it is of, and for whom."""

import re

UNKNOWN = "-"
"""The owner in a receipt from a model or a person, who are not told it."""


def receipt(id, case, owner=UNKNOWN):
    return f"<{id}:{case}:{owner}>"


def receipts_in(text):
    return re.findall(r"<\w+:\w+:[\w-]+>", text)


def is_for(receipt, case, owner):
    """Whether it is of that owner's work on that case. An owner may name others below it."""
    _, its_case, its_owner = receipt.strip("<>").split(":")
    return its_case.startswith(case) and (owner is None or its_owner in (owner, UNKNOWN))
