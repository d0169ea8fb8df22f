"""Random YAML: documents whose value is known, and wilder ones for a comparison with PyYAML."""

import json

WORDS = [
    "a",
    "role",
    "café",
    "it's",
    "a:b",
    "x#y",
    "{topic}",
    "[1]",
    "-",
    "50%",
    "日本",
    '"q"',
    "\\n",
]
_SCALARS = (
    "yes No ON oFF y n true ~ null Null nil 0 -0 +7 010 08 0o7 0x1F 0x_ 0b11 -0b_1 1_000 0_ 1__ "
    "1. .5 -.5 1e3 1.0e+3 1.0e3 1_.0_ ._ .inf -.INF +.inf .nan -.nan 1:30 1:60 0:30 0:30.5 ٣ "
    "2024-01-02 2024-13-02 2024-1-2 0000-01-01 2024-01-02T03:04:05Z = << <<< a b c d -a ?a :a a?"
)
SCALARS = _SCALARS.split()
PIECES = [
    *SCALARS[::7],
    *"-?:,[]{}#&*!|>'\"%@`\\\t\r\xa0\x85\u2028\ufeff",
    *["\n", "\n ", "\n  ", "\n    ", " ", "  ", ": ", ":\n", "- ", "\n- ", "a: ", "\nb: "] * 3,
    *[
        "---",
        "\n---\n",
        "\n...\n",
        "...",
        " #c",
        "&a ",
        "*a",
        "&b\n",
        "*b ",
        "<<: ",
        "? ",
        "!!str ",
    ],
    *[
        ">\n",
        "|\n",
        ">-\n",
        "|+\n",
        ">2\n",
        "|1-\n",
        "''",
        '\\"',
        "\\\n",
        "\\x41",
        "\\u00e9",
        "\r\n",
    ],
    *["\\U0001F600", "\\U00110000", "\\ ", "\\_", "\\/", "{a: ", "[a, ", "\n\n", " \n"],
]


def known(random, indent=0, depth=0):
    """A value, and its text as it follows a key's colon or a dash at the column `indent`."""
    pad = " " * (indent + random.randint(1, 4))
    words = ["w", *random.choices(WORDS, k=random.randint(0, 5))]
    line = " ".join(words)
    end = random.choice(["\n", "\n", "  \n", " # note: x\n", "\n\n", "\n# note\n"])
    if depth == 0 or (depth < 4 and random.random() < 0.3):
        items = [known(random, len(pad), depth + 1) for _ in range(random.randint(1, 4))]
        if random.random() < 0.3:
            return [value for value, _ in items], end + "".join(f"{pad}-{x}" for _, x in items)
        text = "".join(f"{pad}k{n}:{x}" for n, (_, x) in enumerate(items))
        return {f"k{n}": value for n, (value, _) in enumerate(items)}, end + text
    data = random.choice([7, -1.5, True, None, words, {"a": [line, {}], "b": []}, f" {line}\n\t"])
    below = "".join(f"{pad}{word}\n" for word in words)
    return random.choice(
        [
            (line, f" {line}{end}"),
            (line, " " + f"\n{pad}".join(words) + end),
            (line, " '" + line.replace("'", "''") + f"'{end}"),
            (data, f" {json.dumps(data, ensure_ascii=random.random() < 0.5)}{end}"),
            (line + "\n", f" >\n{below}"),
            (line, f" >- # note\n{below}\n"),
            ("\n".join(words) + "\n", f" |\n{below}"),
        ]
    )


def wild(random, indent=-1, depth=0):
    """Mostly valid text, with every feature and some sloppy indentation."""

    def pad(column):
        return " " * (column + random.choice([0] * 20 + [1, -1]))

    def several(make):
        return [make() for _ in range(random.randint(1, 3))]

    inner = indent + random.choice([0, 1, 2, 2, 2, 4]) if depth else 0
    anchor = f" &{random.choice('abcdef')}" if random.random() < 0.15 else ""
    kind = random.random() * (0.4 if depth == 0 else 1) + (0.4 if depth > 2 else 0)
    if kind < 0.3:
        keys = several(lambda: random.choice([*"ghijklmnop", "<<", "'q'", random.choice(SCALARS)]))
        return anchor + "".join(f"\n{pad(inner)}{k}:{wild(random, inner, depth + 1)}" for k in keys)
    if kind < 0.4:
        items = several(lambda: wild(random, inner, depth + 1))
        items = [" " + x.lstrip() if random.random() < 0.4 else x for x in items]
        return anchor + "".join(f"\n{pad(inner)}-{x}" for x in items)
    lines = several(lambda: random.choice(["", " ", "\t", " x", "y  ", "# z", *WORDS]))
    text = "".join(f"\n{pad(indent + 2)}{x}" for x in lines + several(str)[1:])
    if kind < 0.55:
        return f"{anchor} {random.choice('>|')}{random.choice(['', '', '-', '+', '2', '1+'])}{text}"
    if kind < 0.7:
        quote = random.choice(["", "'", '"'])
        return f"{anchor} {quote}t{text}{quote}"
    return f"{anchor} {bracketed(random)}"


def bracketed(random, depth=0):
    kind = random.random()
    if kind > 0.35 or depth > 2:
        return random.choice([*SCALARS, *["*a", "*b", "&a {g: 1}", "&b {h: 2, g: 3}", "'s'"] * 3])
    items = [bracketed(random, depth + 1) for _ in range(random.randint(0, 3))]
    comma = random.choice([", ", ",", " ,\n", ", #c\n  "])
    if kind < 0.2:
        return f"[{comma.join(items)}]"
    return "{" + comma.join(f"{random.choice([*'ghijk', '<<'])}: {x}" for x in items) + "}"


def merges(random):
    """Mappings that merge earlier ones, and override each other's keys."""
    lines = []
    for n in range(random.randint(2, 6)):
        pairs = [f"{key}: {n}" for key in random.sample("xyz", random.randint(0, 2))]
        named = [f"*m{random.randrange(n)}" for _ in range(random.randint(0, min(n, 3)))]
        pairs.insert(random.randint(0, len(pairs)), f"<<: [{', '.join(named)}]")
        lines.append(f"- &m{n} {{{', '.join(pairs)}}}")
    return "\n".join(lines)


def mutated(random, text):
    for _ in range(random.randint(1, 3)):
        at = random.randint(0, len(text))
        piece = random.choice(["", random.choice(PIECES), random.choice(PIECES)])
        text = text[:at] + piece + text[at + random.choice([0, 0, 1, 2, 9]) :]
    return text


def any_document(random):
    kind = random.random()
    if kind < 0.05:
        return merges(random)
    if kind < 0.25:
        return "".join(random.choices(PIECES, k=random.randint(1, 9)))
    text = known(random)[1] if kind < 0.35 else wild(random) + random.choice(["", "\n"])
    return mutated(random, text) if random.random() < 0.5 else text
