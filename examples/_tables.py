"""The arithmetic behind `examples.report`: the figures of a table, over all of its rows."""

import re
import unicodedata
from collections import Counter, defaultdict
from decimal import Decimal

MAX_GROUPS = 12
ALL_ROWS = "All rows"
MISSING = {"", "-", "–", "?", "n/a", "na", "nan", "none", "null"}  # In a column of numbers.
# The sum of years, or the average of order numbers, means nothing.
LABEL = re.compile(r"(?i:(\b|_)(id|no|nr|code|zip|postcode|phone|year|date)\.?$)|[a-z]I[dD]$|#")
AMOUNT = re.compile(
    r"\+?(?P<sign>[-−(]?)(?P<before>[$€£¥]?) ?(?P<minus>[-−]?)(?P<digits>[\d.,' ]*\d)"
    r"(?P<exponent>[eE][-+]?\d\d?)? ?(?P<after>[$€£¥%]|[A-Z]{3})?(?P<last>[-)]?)"
)
DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}(,\d\d)*([,' ]\d{3})+)(\.\d+)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?"),
}


class Table:
    """Each column holds numbers, prose for a model to read, or labels such as names and dates."""

    def __init__(self, rows: list[dict[str, str]]) -> None:
        self.rows = [{name: " ".join(cell.split()) for name, cell in row.items()} for row in rows]
        self.numbers: dict[str, list[Decimal | None]] = {}
        self.units: dict[str, str] = {}
        self.prose: list[str] = []
        self.labels: dict[str, Counter[str]] = {}
        self.notes: list[str] = []
        """What the figures leave out or assume."""
        for name in self.rows[0]:
            self._sort(name)
        repeated = (name for name, counts in self.labels.items() if len(counts) < counts.total())
        self.group_by = next((x for x in repeated if 1 < len(self.labels[x]) <= MAX_GROUPS), None)
        self.groups: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(self.rows):
            self.groups[row[self.group_by] or "(empty)" if self.group_by else ""].append(index)

    def texts(self) -> dict[str, str]:
        """The prose of each group. Kept apart from the figures, it cannot be paired wrongly."""
        texts = {}
        for group, indexes in self.groups.items():
            cells = [(name, self.rows[i][name]) for i in indexes for name in self.prose]
            if lines := [f"{name}: {cell}" for name, cell in cells if cell]:
                texts[group] = "\n".join(lines)
        return texts

    def figures(self) -> str:
        """As Markdown."""
        blocks = [f"The table has {len(self.rows):,} rows."]
        blocks += [self._describe_numbers(name) for name in self.numbers]
        lines = [self._describe_labels(name) for name in self.labels]
        return "\n\n".join([*blocks, "\n".join(lines)]).strip()

    def _sort(self, name: str) -> None:
        cells = [row[name] for row in self.rows]
        filled = [cell for cell in cells if cell.lower() not in MISSING]
        amounts = [AMOUNT.fullmatch(unicodedata.normalize("NFKC", cell)) for cell in cells]
        mostly_amounts = sum(map(bool, amounts)) > len(filled) * 0.6
        if mostly_amounts and not LABEL.search(name) and self._read_numbers(name, amounts):
            return
        # In a script with no spaces, length is the only sign of a sentence.
        if sum(cell.count(" ") > 3 or len(cell) > 40 for cell in filled) > len(filled) * 0.2:
            self.prose.append(name)
        elif filled:
            self._read_labels(name)

    def _read_labels(self, name: str) -> None:
        """North, NORTH and north. are one label, in its first spelling."""
        spellings: dict[str, str] = {}
        for row in self.rows:
            plain = unicodedata.normalize("NFKC", row[name]).casefold().rstrip(".")
            row[name] = spellings.setdefault(plain, row[name])
        self.labels[name] = Counter(row[name] for row in self.rows if row[name])

    def _read_numbers(self, name: str, amounts: list[re.Match[str] | None]) -> bool:
        found = [amount for amount in amounts if amount]
        units = sorted({amount["before"] + (amount["after"] or "") for amount in found} - {""})
        points = [x for x in DIGITS if all(DIGITS[x].fullmatch(each["digits"]) for each in found)]
        if len(units) > 1 or not points:
            problem = f"mixes {' and '.join(units)}" if units[1:] else "is not written as numbers"
            self.notes.append(f"The column {name} {problem}, so nothing in it was added up.")
            return False
        self.units[name] = "".join(units)
        self.numbers[name] = [amount and value(amount, points[0]) for amount in amounts]
        if unread := len(amounts) - len(found):
            self.notes.append(f"The figures for {name} leave out rows with no number: {unread:,}.")
        doubtful = (each for each in found if value(each, points[0]) != value(each, points[-1]))
        if example := next(doubtful, None):
            self.notes.append(f"In {name}, {example[0]} was read with '.' as the decimal mark.")
        return True

    def _describe_numbers(self, name: str) -> str:
        column = self.numbers[name]
        groups = self.groups if self.group_by else {}
        title = f"{name} ({self.units[name]})" if self.units[name] else name
        averages: dict[str, Decimal] = {}
        lines = [[title, "Rows", "Average", "Lowest", "Highest", "Total"], ["---"] + ["--:"] * 5]
        for group, indexes in [*groups.items(), (ALL_ROWS, range(len(column)))]:
            if values := [column[i] for i in indexes if column[i] is not None]:
                total = sum(values)
                averages[group] = rounded(total / len(values))
                figures = [len(values), averages[group], min(values), max(values)]
                lines.append([group, *(f"{Decimal(figure):,f}" for figure in [*figures, total])])
        cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
        table = "\n".join(f"| {' | '.join(line)} |" for line in cells)
        return f"{in_words(title, averages)}\n\n{table}"

    def _describe_labels(self, name: str) -> str:
        counts = self.labels[name]
        if len(counts) == counts.total():
            return f"- {name}: {len(counts):,} values, all different."
        shown = counts.most_common(MAX_GROUPS if len(counts) <= MAX_GROUPS else 3)
        listed = ", ".join(f"{label} ({count:,})" for label, count in shown)
        others = len(counts) - len(shown)
        return f"- Rows by {name}: {listed}" + (f", and {others:,} others." if others else ".")


def in_words(title: str, averages: dict[str, Decimal]) -> str:
    """The average of all rows, and the groups at either end. Each sentence has one figure."""
    sentences = [f"The average of {title} over all rows is {averages.pop(ALL_ROWS):,f}."]
    if len(set(averages.values())) > 1:
        for word, end in ("highest", max(averages.values())), ("lowest", min(averages.values())):
            names = " and ".join(name for name, average in averages.items() if average == end)
            sentences.append(f"The {word} average of {title} is that of {names}: {end:,f}.")
    return " ".join(sentences)


def value(amount: re.Match[str], point: str) -> Decimal:
    digits = re.sub(rf"[^\d{point}]", "", amount["digits"]).replace(",", ".")
    number = Decimal(digits + (amount["exponent"] or ""))
    return -number if amount["sign"] or amount["minus"] or amount["last"] == "-" else number


def rounded(number: Decimal) -> Decimal:
    """To two places, or as many as a small number needs for three digits."""
    return Decimal(f"{number:.{max(2, 2 - number.adjusted())}f}") if number else Decimal(0)
