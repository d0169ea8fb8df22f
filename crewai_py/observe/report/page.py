"""The page: first why the run ended, then when things happened, and last every step in full."""

from __future__ import annotations

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from html import escape

from crewai_py.engine.tool_call import as_text
from crewai_py.journal.decisions import Decision, Pending
from crewai_py.llm.messages import Message
from crewai_py.observe.report.markup import (
    STYLE,
    RepeatFolder,
    StepIndex,
    badge,
    block,
    call_text,
    is_blank,
    kind_of,
    line,
    money,
    plural,
    seconds,
    summary_of,
    table,
    text_of,
    title,
    tokens,
    tone,
)
from crewai_py.observe.report.sources import TROUBLE, ReportedRun, cause_of, intervals_of, tidy
from crewai_py.outputs import AgentUsage, Fact, Span, ToolTrace, Usage

_Field = tuple[str, object]

_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f\ud800-\udfff]")
_ENDINGS = {
    "interrupted": "The run was stopped, or its process ended. Kick it off again to resume it.",
    "cancelled": "The run was cancelled.",
    "running": "The run is still going. This is what it has recorded so far.",
    "paused": "None of its own requests is open. Kick it off again to go on, or to hear what a "
    "run nested in it, under another id, still waits for.",
}
_ON_FIRST_SCREEN = 3


def page(run: ReportedRun) -> str:
    links, main = body(run)
    name = line(run.root.name or kind_of(run.root).title(), 80)
    return document(f"{name}: {line(run.root.status)}", f"<nav>{links}</nav><main>{main}</main>")


def document(name: str, html: str, style: str = STYLE) -> str:
    """It may load nothing and run no script. Its one style sheet is allowed by its hash."""
    source = style_source(style)
    policy = f"default-src 'none'; style-src {source}; base-uri 'none'; form-action 'none'"
    whole = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{name}</title><style>{style}</style>{html}</html>\n"
    )
    return _UNPRINTABLE.sub("\ufffd", whole)


def style_source(style: str = STYLE) -> str:
    """How a content security policy names the style sheet."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()}'"


def framed(html: str, name: str) -> str:
    """A whole page, for a notebook."""
    # In a frame with no address of its own, "#step" would mean the notebook's page.
    inner = escape(html.replace('href="#', 'href="about:srcdoc#'))
    style = "box-sizing:border-box;width:100%;height:40em;border:1px solid #8886"
    return f'<iframe title="{name}" sandbox="" style="{style}" srcdoc="{inner}"></iframe>'


def body(run: ReportedRun) -> tuple[str, str]:
    """The links to a run's sections, and those sections."""
    root = run.root
    tidy(root)
    index, cause = StepIndex(root), cause_of(root)
    problems = list(_problem_rows(index))
    all_on_top = root.status == "completed" and len(problems) <= _ON_FIRST_SCREEN
    sections = {
        "Timeline": _Timeline(root, index, cause).html() if root.children else "",
        "Problems": "" if all_on_top else table(("Step", "What happened"), problems),
        "Approvals": table(("Step", "Request", "By", "Feedback"), _approval_rows(index)),
        "Facts": table(("Step", "Claim", "Source"), _fact_rows(index)),
        "Tokens": _token_table(index),
        "Inputs": _fields(root.content.get("inputs", {}).items()),
        "Steps": _StepCards(index, cause).html(),
    }
    shown = {name: html for name, html in sections.items() if html}
    name = line(root.name or kind_of(root).title(), 80)
    links = "".join(f'<a href="#{each.lower()}">{each}</a>' for each in ("Outcome", *shown))
    return links, (
        f'<header id="outcome"><h1><bdi>{name}</bdi> {badge(root)}</h1>'
        + f"<p>{_figures(run, index)}</p></header>"
        + _outcome(root, index, cause, problems)
        + "".join(f"<p><small>{line(note, 400)}</small></p>" for note in run.notes)
        + "".join(f'<h2 id="{each.lower()}">{each}</h2>{html}' for each, html in shown.items())
    )


def _figures(run: ReportedRun, index: StepIndex) -> str:
    replies = [spend.usage for _, spend in index.found(AgentUsage)]
    usage = sum(replies, Usage())
    counts = {
        "model call": sum(span.kind == "llm_call" for span in index.steps),
        "tool call": sum(span.kind == "tool" for span in index.steps),
        "token": usage.total_tokens,
    }
    figures = [f"<b>{seconds(run.root.duration)}</b>"]
    figures += [f"<b>{count:,}</b> {plural(what, count)}" for what, count in counts.items()]
    if any(reply.cost is not None for reply in replies):
        figures.append(f"cost <b>{escape(money(usage.cost))}</b>")
    if began := run.root.content.get("time"):
        figures.append(_date(began))
    if run.id:
        figures.append(f"run <code>{line(run.id)}</code>")
    return " · ".join(figures)


def _outcome(root: Span, index: StepIndex, cause: Sequence[Span], problems: list[list[str]]) -> str:
    waiting = [s for s in index.steps if s.kind == "decision" and s.status == "paused"]
    if root.status == "paused" and waiting:
        requests = "".join(_request(span, index) for span in waiting)
        return f'<section class="wait"><h2>Waiting for a person</h2>{requests}</section>'
    if root.status != "completed":
        return _cause(root, index, cause)
    answer = block(root.content.get("answer") or "(no answer)")
    html = f'<section class="good"><h2>Answer</h2>{answer}</section>'
    if problems:
        heading = f"{len(problems):,} {plural('problem', len(problems))} on the way"
        first = table(("Step", "What happened"), problems[:_ON_FIRST_SCREEN])
        more = '<a href="#problems">See all</a>' if len(problems) > _ON_FIRST_SCREEN else ""
        html += f'<section class="wait"><h2>{heading}</h2>{first}{more}</section>'
    return html


def _cause(root: Span, index: StepIndex, cause: Sequence[Span]) -> str:
    failed = root.status == "failed"
    html = f'<section class="{"bad" if failed else "wait"}">'
    html += f"<h2>{'Why it failed' if failed else 'Where it stands'}</h2>"
    html += block(_failure_of(root) or _ENDINGS.get(root.status, ""))
    if frames := root.content.get("raised at"):
        html += f"<small>Raised at</small>{block(frames)}"
    if cause:
        html += _path_to(cause[-1], index)
    # A limit or a guardrail ends a task for what its last steps did.
    last = cause[-1] if cause else root
    before = last.children
    if cause and not before:
        siblings = index.parent[last].children
        before = siblings[: siblings.index(last)]
    rows = [(index.mention(span), summary_of(span)) for span in before[-_ON_FIRST_SCREEN:]]
    return html + table(("Just before", ""), rows) + "</section>"


def _request(span: Span, index: StepIndex) -> str:
    request = span.content["request"]
    expiry = request.expires_at and _date(request.expires_at)
    fields = (*_request_fields(request), ("Request id", request.id), ("Expires", expiry))
    return _path_to(span, index) + _fields(field for field in fields if field[1])


def _fields(fields: Iterable[_Field]) -> str:
    rows = "".join(f"<dt>{line(name)}<dd>{block(value)}" for name, value in fields)
    return f"<dl>{rows}</dl>" if rows else ""


def _path_to(span: Span, index: StepIndex) -> str:
    button = f'<a class="go" href="#s{index.number[span]}">Go to the step</a>'
    return f"<p>{button} {' › '.join(map(title, [*index.path(span), span]))}</p>"


def _date(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


# The timeline


_OPEN_UP_TO = 60  # Steps in a run. In a longer one, only the way to the cause is unfolded.
_FOLD_OVER = 50  # Steps with one parent.
_WIDTH = 10_000
_VISIBLE = 40
_COLOURS = {"llm_call": "model", "tool": "tool", "decision": "wait"}


class _Timeline:
    """A row for each step, with a bar for its time. Bars are SVG, which needs no inline style."""

    def __init__(self, root: Span, index: StepIndex, cause: Sequence[Span]) -> None:
        self._root, self._index, self._cause = root, index, set(cause)
        self._origin = root.start or 0.0
        self._scale = _WIDTH / (root.duration or 1.0)

    def html(self) -> str:
        ticks = "".join(
            f"<span>{seconds(self._root.duration * n / 4)}</span>" for n in (1, 2, 3, 4)
        )
        key = '<b class="key model">model</b> <b class="key tool">tool</b> '
        key += '<b class="key bad">trouble</b> <b class="key other">other</b>'
        return (
            f'<div class="timeline"><div class="row head"><span>{key}</span>'
            f'<span class="axis">{ticks}</span><span>time</span><span>tokens</span></div>'
            f"{self._rows(self._root.children)}</div>"
        )

    def _rows(self, spans: Sequence[Span]) -> str:
        if len(spans) <= _FOLD_OVER:
            return "".join(map(self._step, spans))
        size = _FOLD_OVER
        while len(spans) > size * _FOLD_OVER:
            size *= _FOLD_OVER
        parts = (spans[n : n + size] for n in range(0, len(spans), size))
        return "".join(self._fold(part) if len(part) > 1 else self._step(part[0]) for part in parts)

    def _step(self, span: Span) -> str:
        if span.kind == "tool" and (arguments := span.content.get("arguments")):
            about = line(arguments, 70)
        elif span.kind == "task":
            about = line(span.agent, 70)
        else:
            about = summary_of(span, 70)
        label = self._index.link(span, f"{title(span)} <small>{about}</small>")
        if not span.children:
            return f'<div class="row">{self._cells(label, [span])}</div>'
        alone = len(self._index.parent[span].children) == 1
        is_open = alone or span in self._cause or len(self._index.number) <= _OPEN_UP_TO
        return self._group(label, [span], span.children, is_open)

    def _fold(self, spans: Sequence[Span]) -> str:
        *_, last = spans[-1].walk()
        label = f"Steps {self._index.number[spans[0]]:,} to {self._index.number[last]:,}"
        if count := sum(each.status in TROUBLE for span in spans for each in span.walk()):
            label += f' <b class="badge bad">{count:,} {plural("problem", count)}</b>'
        return self._group(label, spans, spans, not self._cause.isdisjoint(spans))

    def _group(self, label: str, spans: Sequence[Span], inner: Sequence[Span], open: bool) -> str:
        summary = f'<summary class="row">{self._cells(label, spans)}</summary>'
        tag = "<details open>" if open else "<details>"
        return f"{tag}{summary}<div>{self._rows(inner)}</div></details>"

    def _cells(self, label: str, spans: Sequence[Span]) -> str:
        times = intervals_of(spans)
        took = seconds(max(end for _, end in times) - min(times)[0]) if times else ""
        used = f"{count:,}" if (count := tokens(spans)) else ""
        return f"<span>{label}</span>{self._bars(spans)}<span>{took}</span><span>{used}</span>"

    def _bars(self, spans: Sequence[Span]) -> str:
        """A step that holds others is a pale bar with theirs upon it."""
        shapes: dict[str, set[str]] = defaultdict(set)
        tops = set(spans)
        for span in (each for top in spans for each in top.walk()):
            if span.start is not None and (span in tops or not span.children):
                colour = _colour(span)
                # Among many bars, widening the short ones would hide where the time went.
                least = _VISIBLE if [span] == spans or colour in ("bad", "wait") else 1
                width = min(max(round(span.duration * self._scale), least), _WIDTH)
                left = min(max(round((span.start - self._origin) * self._scale), 0), _WIDTH - width)
                shapes[colour].add(f"M{left} 0h{width}v1h-{width}z")
        order = ("whole", "other", "model", "tool", "wait", "bad")
        paths = (
            f'<path class="{c}" d="{"".join(sorted(shapes[c]))}"/>' for c in order if shapes[c]
        )
        frame = f'viewBox="0 0 {_WIDTH} 1" preserveAspectRatio="none" aria-hidden="true"'
        return f"<svg {frame}>{''.join(paths)}</svg>"


def _colour(span: Span) -> str:
    if span.children:
        return "whole"
    if span.status == "stopped":
        return "other"
    return "bad" if tone(span) == "bad" else _COLOURS.get(span.kind, "other")


# Tables of what is spread over the steps


def _problem_rows(index: StepIndex) -> Iterator[list[str]]:
    for span in index.number:
        error = span.content.get("error")
        passed_up = any(
            c.status in TROUBLE and c.content.get("error") == error for c in span.children
        )
        if span in index.parent and span.status in TROUBLE and not passed_up:
            yield [index.mention(span), line(_failure_of(span), 400)]
        for failure in span.content.get("earlier", ()):
            if not any(failure in child.content.get("earlier", ()) for child in span.children):
                yield [index.mention(span), f"<i>Earlier attempt:</i> {line(failure, 400)}"]
        for warning in (item for item in span.found if isinstance(item, str)):
            yield [index.mention(span), f"<i>Warning:</i> {line(warning, 1000)}"]


def _approval_rows(index: StepIndex) -> Iterator[list[str]]:
    for span in index.steps:
        if span.kind == "decision":
            request, decision = span.content.get("request"), span.content.get("decision")
            about = (
                " ".join(line(value) for _, value in _request_fields(request) if value)
                if request
                else ""
            )
            said = [line(decision.by), line(decision.feedback)] if decision else ["", ""]
            yield [index.mention(span), about, *said]


def _fact_rows(index: StepIndex) -> Iterator[list[str]]:
    seen = set()
    for span, fact in index.found(Fact):
        if (identity := (fact.payload_hash, fact.claim)) not in seen:
            seen.add(identity)
            source = f"{fact.source_org} {fact.source_url}"
            yield [index.mention(span), line(fact.claim, 1000), line(source, 1000)]


def _token_table(index: StepIndex) -> str:
    totals: dict[tuple[str, str], Usage] = defaultdict(Usage)
    for span, spend in index.found(AgentUsage):
        model = span.attrs.get("answered_by", span.name) if span.kind == "llm_call" else ""
        totals[line(spend.agent), line(model)] += spend.usage
    if len(totals) > 1:
        totals["<b>All</b>", ""] = sum(totals.values(), Usage())
    columns = {
        "Replies": "successful_requests",
        "Prompt": "prompt_tokens",
        "Cached": "cached_prompt_tokens",
        "Completion": "completion_tokens",
        "Reasoning": "reasoning_tokens",
        "Total": "total_tokens",
    }
    used = {
        k: name for k, name in columns.items() if any(getattr(u, name) for u in totals.values())
    }
    priced = any(spend.usage.cost is not None for _, spend in index.found(AgentUsage))
    rows = []
    for who, usage in totals.items():
        counts = [f"{getattr(usage, name):,}" for name in used.values()]
        rows.append([*who, *counts, escape(money(usage.cost))] if priced else [*who, *counts])
    costs = ["Cost"] if priced else []
    return table(("Agent", "Model", *used, *costs), rows, "figures")


# The steps


_USUAL_ATTRS = (("purpose", "task"), ("finish_reason", "stop"), ("finish_reason", "tool_calls"))
_HIDDEN_ATTRS = ("passed", "replaced", "approved", "by", "call_id")


class _StepCards:
    """A card for each step, with all that is known of it."""

    def __init__(self, index: StepIndex, cause: Sequence[Span]) -> None:
        self._index, self._cause, self._repeats = index, cause, RepeatFolder()
        self._last_call: dict[Span, Span] = {}
        """By the step that holds it."""

    def html(self) -> str:
        return "".join(self._card(span) for span in self._index.steps)

    def _card(self, span: Span) -> str:
        number, content = self._index.number[span], span.content
        above = "".join(
            f"{self._index.link(s, line(s.name or s.kind, 40))} › " for s in self._index.path(span)
        )
        rows = [self._row(number, each, "bad") for each in _error_fields(span)]
        if repeated := content.get("repeated"):
            rows.append(f"<dt>Prompt<dd><small>{self._earlier(span, repeated)}</small>")
        if "messages" in content:
            self._last_call[self._index.parent[span]] = span
        fold = span not in self._cause
        rows += [self._row(number, each, "sent", fold) for each in _input_fields(span)]
        rows += [self._row(number, each, "") for each in _output_fields(span)]
        return (
            f'<article id="s{number}" class="{tone(span)}"><header><h3><small>#{number}</small> '
            f"{title(span)}</h3><small>{above}{_details(span)}</small></header>"
            f"<dl>{''.join(rows)}</dl></article>"
        )

    def _row(self, number: int, field: _Field, style: str, fold: bool = False) -> str:
        label, value = field
        if is_blank(value):
            return ""
        shown = self._repeats.show(text_of(value), number, fold)
        return f'<dt>{line(label)}<dd class="{style}">{shown}'

    def _earlier(self, span: Span, count: int) -> str:
        before = self._last_call[self._index.parent[span]]
        what = "message is" if count == 1 else f"{count:,} messages are"
        link = self._index.link(before, f"step {self._index.number[before]}")
        return f"The first {what} as in {link}."


def _details(span: Span) -> str:
    attrs = [
        f"{name.replace('_', ' ')}: {value}"
        for name, value in span.attrs.items()
        if (name, value) not in _USUAL_ATTRS and name not in _HIDDEN_ATTRS
    ]
    took = seconds(span.duration) if span.start is not None else ""
    used = f"{count:,} tokens" if (count := tokens([span])) else ""
    return " · ".join(line(each) for each in (span.agent, took, used, *attrs) if each)


def _error_fields(span: Span) -> Iterator[_Field]:
    if span.status != "paused":
        yield "Error" if span.error else "Why", _failure_of(span)
    yield "Raised at", span.content.get("raised at")
    for failure in span.content.get("earlier", ()):
        yield "Earlier attempt", failure


def _failure_of(span: Span) -> str:
    message = span.content.get("error") or ""
    if span.status == "in doubt":
        return "It started, and no result was recorded. It may have done its work."
    named = message if span.error in message else f"{span.error}: {message}".removesuffix(": ")
    return "\n".join(text for text in (named, span.content.get("members")) if text)


def _input_fields(span: Span) -> Iterator[_Field]:
    content = span.content
    yield "Description", content.get("description")
    for message in content.get("messages", ()):
        yield _message_field(message)
    if "messages" not in content:
        yield "New in the prompt", "\n\n".join(content.get("prompt") or ())
    yield "Arguments", content.get("arguments")
    if isinstance(request := content.get("request"), Pending):
        yield from _request_fields(request)
    else:
        yield "Request", request


def _message_field(message: Message) -> _Field:
    calls = [f"→ {call_text(call)}" for call in message.tool_calls]
    images = ["[an image]" for _ in message.images]
    images += [f"[the file {each.name}]" for each in message.documents]
    text = [message.content] if message.content else []
    return message.role.title(), "\n".join(text + calls + images)


def _request_fields(request: Pending) -> Iterator[_Field]:
    yield "Tool", request.tool
    yield "Arguments", request.arguments
    yield "Question" if request.kind == "question" else "To review", request.text
    yield "Asked again", request.problem


def _output_fields(span: Span) -> Iterator[_Field]:
    content = span.content
    yield "Reasoning", content.get("reasoning")
    yield "Reply", content.get("text")
    for call in content.get("tool_calls", ()):
        yield "Calls", call_text(call)
    if isinstance(decision := content.get("decision"), Decision):
        yield "By", decision.by
        yield "Feedback", decision.feedback
        yield "Edited arguments", decision.arguments
        yield "Result", decision.result
    yield "Result", content.get("output")
    if "replaced" not in span.attrs:  # The check did not say whether this is the answer it got.
        yield "Passed as", content.get("replacement")
    elif span.attrs["replaced"]:
        yield "Replaced by", content.get("replacement")
    yield "Answer" if span.kind != "step" else "Returned", content.get("answer")
    for item in span.found:
        if isinstance(item, ToolTrace):
            yield "Called", f"{item.tool}({as_text(item.arguments)})\n{item.output}"
        elif isinstance(item, Fact | str):
            yield "Fact" if isinstance(item, Fact) else "Warning", item
