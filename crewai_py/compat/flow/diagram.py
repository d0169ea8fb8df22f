"""A CrewAI flow as its author wrote it, for the core to draw."""

from __future__ import annotations

from crewai_py.compat.flow.conversation import with_conversation
from crewai_py.compat.flow.feedback import feedback_config
from crewai_py.compat.flow.graph import BEGIN, NEVER, emitted_labels, first_steps, steps_of
from crewai_py.flow.diagram import Diagram
from crewai_py.flow.graph import Mark, Trigger, labels_of


def diagram_of(flow: type, is_conversational: bool) -> Diagram:
    """Steps that can never run are in it too, since CrewAI does not refuse them."""
    marks = with_conversation(steps_of(flow)) if is_conversational else steps_of(flow)
    drawn, labels = {}, {}
    for name, mark in marks.items():
        method = getattr(flow, name)
        if (review := feedback_config(method)) and review.emit:
            labels[name] = review.emit
        elif emitted := emitted_labels(method):
            labels[name] = [*emitted, *(labels_of(method) or ())]
        drawn[name] = Mark(_as_texts(mark.trigger), routes=mark.routes or name in labels)
    return Diagram(flow, drawn, set(first_steps(marks)), labels)


def _as_texts(trigger: Trigger | None) -> Trigger | None:
    """In CrewAI, a step that is given as a method is only its name, which a label meets too."""
    if trigger is None or trigger.name in (NEVER, BEGIN):
        return None
    if not trigger.parts:
        return Trigger("text", trigger.name)
    return Trigger(trigger.kind, parts=tuple(filter(None, map(_as_texts, trigger.parts))))
