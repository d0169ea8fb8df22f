"""How a CrewAI flow asks people: `@human_feedback` about a step's result, and `self.ask()`.

A question goes to the flow's provider, else to that of `flow_config`. With neither, it goes to the
kickoff's `reviewer=` or `journal=` as the core's questions do, and else to the console. A journal
keeps each answer, so a resume does not ask again.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import datetime
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

from crewai_py._util.checks import expect
from crewai_py.compat import events
from crewai_py.compat.console import typed_line
from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.flow import models
from crewai_py.compat.flow.context import announce, current_flow_method_name
from crewai_py.compat.flow.pending import PendingFeedbackContext
from crewai_py.compat.flow.state import id_of
from crewai_py.errors import ConfigError, log_error
from crewai_py.journal.decisions import EXPIRY
from crewai_py.run import approvals
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import running_step
from crewai_py.run.step import LOGGER, PLAIN_EFFECT

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__human_feedback_config__"

run_asks = contextvars.ContextVar("crewai_py.run_asks", default=False)
"""Whether the kickoff was given a `reviewer=` or a `journal=`."""


@runtime_checkable
class HumanFeedbackProvider(Protocol):
    def request_feedback(self, context: PendingFeedbackContext, flow: Any) -> Any:
        """Return the person's words, or raise `HumanFeedbackPending`. It may be async."""


@runtime_checkable
class InputProvider(Protocol):
    def request_input(self, message: str, flow: Any, metadata: Any = None) -> Any:
        """Return a text, an `InputResponse` or None."""


@dataclass
class InputResponse:
    text: str | None
    metadata: dict[str, Any] | None = None


@dataclass
class FlowConfig:
    """The providers of every flow that has none of its own."""

    hitl_provider: HumanFeedbackProvider | None = None
    input_provider: InputProvider | None = None


flow_config = FlowConfig()


@dataclass
class ConsoleProvider:
    verbose: bool = True

    def request_feedback(self, context: PendingFeedbackContext, flow: Any) -> str:
        about = {"method_name": context.method_name}
        asked = {"output": context.method_output, "message": context.message, "emit": context.emit}
        announce(flow, events.HumanFeedbackRequestedEvent, **about, **asked)
        shown = _question_of(context) if self.verbose else context.message
        try:
            feedback = typed_line("Your feedback, or Enter for none: ", shown)
        except EOFError:
            raise ConfigError(
                f"The step {context.method_name!r} needs a person's feedback, and standard input "
                "has ended. Run it on a terminal, or pass a provider=, a reviewer= or a journal=."
            ) from None
        announce(flow, events.HumanFeedbackReceivedEvent, **about, feedback=feedback, outcome=None)
        return feedback

    def request_input(self, message: str, flow: Any, metadata: Any = None) -> str:
        return typed_line(">>> ", message) if self.verbose else typed_line(f"{message} ")


def _question_of(context: PendingFeedbackContext) -> str:
    return f"{context.method_output}\n\n{context.message}"


# Feedback on a step's result


@dataclass
class HumanFeedbackResult:
    output: Any
    feedback: str
    outcome: str | None = None
    timestamp: datetime.datetime = field(default_factory=datetime.datetime.now)
    method_name: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class HumanFeedbackConfig:
    message: str
    emit: Sequence[str] | None = None
    """The labels to route by. `llm` reads the person's words as one of them."""
    llm: Any = None
    default_outcome: str | None = None
    """For an empty answer. By default the first label."""
    metadata: dict[str, Any] | None = None
    provider: HumanFeedbackProvider | None = None
    learn: bool = False
    """Keep lessons from the feedback in the flow's memory, and apply them to later results."""
    learn_source: str = "hitl"
    learn_strict: bool = False
    """Fail if learning does."""


def human_feedback(*args: Any, **keywords: Any) -> Callable[[F], F]:
    """Have a person review a step's result. It takes the fields of `HumanFeedbackConfig`."""
    config = HumanFeedbackConfig(*args, **keywords)
    expect(isinstance(config.message, str), "@human_feedback(message=)", "a text", config.message)
    expect(not isinstance(config.emit, str), "@human_feedback(emit=)", "a list", config.emit)
    if (default := config.default_outcome) is not None and config.emit is None:
        raise ConfigValueError("default_outcome requires emit, the labels that it is one of.")
    if default is not None and default not in (config.emit or ()):
        raise ConfigValueError(f"default_outcome {default!r} must be one of {config.emit}.")

    def mark(method: F) -> F:
        setattr(method, _MARK, config)
        return method

    return mark


def feedback_config(method: object) -> HumanFeedbackConfig | None:
    return getattr(method, _MARK, None)


def review(
    flow: Any, name: str, output: Any, loop: asyncio.AbstractEventLoop
) -> HumanFeedbackResult:
    """It blocks. An async provider runs on `loop`, the flow's own."""
    request = _request_for(flow, name, output)
    return conclude(flow, request, _feedback_on(flow, request, loop))


def _request_for(flow: Any, name: str, output: Any) -> PendingFeedbackContext:
    config = feedback_config(flow._flow_method(name))
    assert config, "only a step with the decorator is reviewed"
    if config.learn and flow.memory is not None:
        with _learning(config):
            output = models.with_lessons(output, flow.memory, config.learn_source, config.llm)
    model = getattr(config.llm, "model", config.llm)
    return PendingFeedbackContext(
        flow_id=id_of(flow.state),
        flow_class=f"{type(flow).__module__}.{type(flow).__name__}",
        method_name=name,
        method_output=output,
        message=config.message,
        emit=list(config.emit) if config.emit else None,
        default_outcome=config.default_outcome,
        metadata=dict(config.metadata or {}),
        llm=model if isinstance(model, str) else None,
    )


def _feedback_on(
    flow: Any, request: PendingFeedbackContext, loop: asyncio.AbstractEventLoop
) -> str:
    config = feedback_config(flow._flow_method(request.method_name))
    provider = (config and config.provider) or flow_config.hitl_provider
    if provider is None and run_asks.get():
        said = _asked_by_run(_question_of(request))
        if said is None and request.emit and not request.default_outcome:
            raise models.HumanFeedbackCollapseError(  # The first label is often an approval.
                f"The review of {request.method_name!r} was declined or has expired. Give "
                "@human_feedback a default_outcome= for that case."
            )
        return said or ""
    if provider is None:
        shown = {n: vars(request)[n] for n in ("message", "metadata", "emit", "method_name")}
        typed = functools.partial(flow._request_human_feedback, output=request.method_output)
        return str(_kept_answer(functools.partial(typed, **shown)))
    wanted = "an object with request_feedback(context, flow)"
    expect(hasattr(provider, "request_feedback"), "@human_feedback(provider=)", wanted, provider)

    def words() -> str:
        said = provider.request_feedback(request, flow)
        if inspect.iscoroutine(said):
            said = asyncio.run_coroutine_threadsafe(said, loop).result()
        return "" if said is None else str(said)

    return str(_kept_answer(words))


def conclude(flow: Any, request: PendingFeedbackContext, feedback: str) -> HumanFeedbackResult:
    """Read the words as an outcome, learn from them, and add them to the flow's history."""
    config = feedback_config(flow._flow_method(request.method_name))
    llm = (config and config.llm) or request.llm
    outcome = request.emit and (request.default_outcome or request.emit[0])
    if feedback.strip() and request.emit:
        outcome = flow._collapse_to_outcome(feedback=feedback, outcomes=request.emit, llm=llm)
    if feedback.strip() and config and config.learn and flow.memory is not None:
        with _learning(config):
            source = config.learn_source
            models.keep_lessons(request.method_output, feedback, flow.memory, source, llm)
    result = flow.last_human_feedback = HumanFeedbackResult(
        request.method_output,
        feedback,
        outcome or None,
        method_name=request.method_name,
        metadata=request.metadata,
    )
    flow.human_feedback_history.append(result)
    return result


@contextlib.contextmanager
def _learning(config: HumanFeedbackConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if config.learn_strict:
            raise
        log_error(
            LOGGER, "Learning from feedback failed; the flow goes on.", error, logging.WARNING
        )


# A question in the middle of a step


def ask(flow: Any, message: str, timeout: float | None, metadata: Any) -> InputResponse:
    about = {"method_name": current_flow_method_name.get(), "message": message}
    announce(flow, events.FlowInputRequestedEvent, **about, metadata=metadata)
    if flow.persistence is not None:  # The wait may outlast the process.
        flow.persistence.save_state(id_of(flow.state), "_ask_checkpoint", flow.state)
    provider = flow.input_provider or flow_config.input_provider
    if provider is None and run_asks.get():
        response = InputResponse(_asked_by_run(message, timeout))
    else:
        request = (provider or ConsoleProvider()).request_input
        call = functools.partial(request, message, flow, metadata=metadata)
        response = InputResponse(**_kept_answer(lambda: vars(_response(call, timeout))))
    answered = {"response": response.text, "response_metadata": response.metadata}
    announce(flow, events.FlowInputReceivedEvent, **about, metadata=metadata, **answered)
    entry = {**about, **answered, "metadata": metadata, "timestamp": datetime.datetime.now()}
    flow.input_history.append(entry)
    return response


def _response(request: Callable[[], Any], timeout: float | None) -> InputResponse:
    """It has no text if the provider fails or time runs out, as projects expect."""
    answer: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            log_error(LOGGER, "The input provider failed, so ask() gives None.", error)
            answer.set_result(None)

    if timeout is None:
        work()
    else:  # Not a pool's thread, which would keep the program from ending.
        threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    concurrent.futures.wait([answer], timeout)
    said = answer.result() if answer.done() else None
    if isinstance(said, InputResponse):
        return said
    return InputResponse(said if isinstance(said, str) else None)


# Both kinds, in the core's run


def _kept_answer(obtain: Callable[[], Any]) -> Any:
    """The answer that an earlier attempt at this step got, or else a new one."""
    step = running_step()
    if not (step and step.is_recorded):
        return obtain()
    answer = None if step.will_restore_next("state", "answer") else obtain()
    return run_blocking(step.child("state", "answer").keep(PLAIN_EFFECT, answer))


def _asked_by_run(question: str, timeout: float | None = None) -> str | None:
    """None if the person declines with no words, or time runs out."""
    if (step := running_step()) is None:
        raise ConfigError("ask() works only in a step of a running flow.")
    usual = step.context.decision_timeout
    step.update(decision_timeout=timeout or usual)
    try:
        asking = approvals.ask(step, "question", text=question, schema={"type": "string"})
        decision = run_blocking(asking)
    finally:
        step.update(decision_timeout=usual)
    if decision.approve:
        return str(decision.result or "")
    return None if decision.by == EXPIRY else decision.feedback or None
