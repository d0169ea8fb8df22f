"""Calling the user's functions: what they can see of a run, and which thread runs them.

Whatever a function starts must stay in its run, or a resume would repeat the effects. A thread
begins with no context variables, and nothing tells it from one that serves somebody else except the
call that gave it its work. So once a run has called a function of the user's, two methods of the
standard library are wrapped. Called from anywhere else, they do as before.

- A job submitted to a `ThreadPoolExecutor` runs in the submitter's context, as with
  `asyncio.to_thread`, and so joins the run.
- A plain `Thread` may live on and work for others, so it cannot safely join. It only remembers
  where it was started. In a journalled run, a kickoff in it is refused while that step is at work.
"""

from __future__ import annotations

import asyncio
import contextvars
import copy
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from crewai_py._util.json import digest
from crewai_py._util.threads import Interrupted, in_thread, on_fork, on_worker, portable_error
from crewai_py.errors import ConfigError, CrewError, RunCancelled, RunPaused, StopRun, crashed
from crewai_py.outputs import Fact, TaskOutput, ToolTrace, distinct
from crewai_py.run.blocking import blocking_call, origin
from crewai_py.run.nested import NestedRuns, PoolJob, SiblingFailed, pool_job
from crewai_py.run.step import Step

T = TypeVar("T")
if TYPE_CHECKING:
    import typing_extensions

    Deps = typing_extensions.TypeVar("Deps", default=Any)
else:
    Deps = TypeVar("Deps")

_CLEANUP_SECONDS = 0.25  # For an abandoned async tool to run its `finally` blocks.
_STARTED_IN = "_crewai_py_started_in"

enclosing_step: contextvars.ContextVar[Step | None] = contextvars.ContextVar(
    "crewai_py.step", default=None
)
"""The step whose function is running. A crew kicked off there joins its run."""
# A forked worker goes on to serve other runs.
on_fork(after_in_child=lambda: enclosing_step.set(None))


class RunContext(Generic[Deps]):
    """What a guardrail, hook, condition or callback gets as its second argument, if it has one.

    A flow's step gets one by annotating a parameter with this class.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        context = step.context
        self.deps: Deps = context.deps
        """The object given to the kickoff. It never enters a prompt."""
        self.inputs: Mapping[str, Any] = context.inputs
        self.run_id, self.owner = context.run_id, context.owner
        self.task, self.agent = context.task, context.agent
        """The task's name, and the agent's role."""

    @property
    def outputs(self) -> list[TaskOutput]:
        """Those of the tasks that completed before this one's wave."""
        return list(self._step.context.earlier)

    @property
    def facts(self) -> list[Fact]:
        """Those of `outputs`, then this task's so far."""
        earlier = [fact for output in self._step.context.earlier for fact in output.facts]
        return distinct(earlier + self._found_in_task(Fact))

    @property
    def tool_traces(self) -> list[ToolTrace]:
        """Those of `outputs`, then this task's so far."""
        earlier = [trace for output in self._step.context.earlier for trace in output.tool_traces]
        return earlier + self._found_in_task(ToolTrace)

    @property
    def evidence(self) -> list[Any]:
        """What no model wrote: inputs, the user's messages and files, facts and tools' results."""
        read, files = self._step.context.conversation, self._step.context.read_files()
        earlier = [
            each.content
            for each in (read() if read else ())
            if each.role == "user" or (each.answers and not each.failed and not each.delegated)
        ]
        results = [t.output for t in self.tool_traces if not t.failed and not t.delegated]
        return [*self.inputs.values(), *earlier, *files, *map(str, self.facts), *results]

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """JSON data that a task's tools share. Only a tool's changes to it are kept."""
        return copy.deepcopy(dict(self._step.context.state))

    @property
    def cancelled(self) -> bool:
        """True once nobody waits for this function. Threads cannot be killed: a long one asks."""
        step = self._step
        return bool(step.stopped or (step.stop_reason() and not _is_waited_for(step)))

    @property
    def seconds_left(self) -> float | None:
        """Until the nearest deadline, if there is one."""
        return self._step.seconds_left()

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this tool call or flow step, and for no other.

        Send it to an API that takes one, and a repeat after a crash does no harm.
        """
        step = self._step
        place = step.parent if step.kind == "tool" and step.parent else step
        return digest([step.context.nonce, place.key], length=32)

    def warn(self, text: str) -> None:
        """Add a note to the result's `warnings`. The model does not see it."""
        self._step.warn(str(text))

    def _found_in_task(self, kind: type[T]) -> list[T]:
        task = next((step for step in self._step.lineage() if step.kind == "task"), self._step)
        return task.span.findings_of(kind)


async def call_function(step: Step, function: Callable[..., Any], /, *args: Any) -> Any:
    """Call a user's plain or async function. A plain one never runs on the event loop."""
    if step.is_recorded:
        await step.save()
    if step.kind != "llm_call":
        _follow_threads()
    outer, nested = step.nested_runs, NestedRuns()
    step.nested_runs, token = nested, enclosing_step.set(step)
    try:
        try:
            call = functools.partial(function, *args)
            if step.is_recorded:
                call = functools.partial(_noting_origin, step, call)
            result = call() if is_async(function) else await _in_its_thread(step, call)
            if inspect.isawaitable(result):
                result = await result
        except (StopRun, Interrupted, SystemExit, asyncio.CancelledError) as error:
            _raise_for_the_run(step, error)
        finally:
            enclosing_step.reset(token)
        if not nested.pause:
            if nested.failed:
                nested.record_failures()
            return result
        await nested.cancel_and_wait()
    except Exception as error:
        if isinstance(error, RunPaused):  # Perhaps of another run, which this one must wait for.
            nested.pause = nested.pause or error
        await nested.cancel_and_wait()
        if not nested.pause:
            for key in nested.behind(error):
                step.retry_on_resume(key)
            raise
    finally:
        step.nested_runs = outer
    raise step.pause(nested.pause)  # Whether or not the function caught it.


def _in_its_thread(step: Step, call: Callable[[], Any]) -> Awaitable[Any]:
    caller = step.context.caller if step.context.is_alone else None
    return in_thread(call, caller.submit if caller else on_worker)


def _noting_origin(step: Step, call: Callable[[], Any]) -> Any:
    step.origin = origin()
    return call()


def _raise_for_the_run(step: Step, error: BaseException) -> NoReturn:
    if isinstance(error, StopRun):
        raise step.end_run(error)
    if isinstance(error, SystemExit):  # Of an async function, as of a plain one.
        raise portable_error(error) from error
    if isinstance(error, Interrupted):
        stopped = RunCancelled(f"The run was cancelled: {step.name!r} raised KeyboardInterrupt.")
        raise step.end_run(stopped) from None
    if (task := asyncio.current_task()) and task.cancelling():
        raise error
    raise RuntimeError("Something that it awaited was cancelled.") from error


async def call_validators(step: Step, read: Callable[[], T]) -> T:
    """Build a value of the user's types. Their validators are quick, so they run on the loop."""
    await step.save()
    return read()


async def call_back(step: Step, what: str, function: Callable[..., Any], value: Any) -> Any:
    """Call `function(value)` or `function(value, context)`. Its crash becomes a `CrewError`."""
    args = (value, RunContext(step)) if takes_second(function, "context", "ctx") else (value,)
    try:
        return await call_function(step, function, *args)
    except CrewError:
        raise
    except Exception as error:
        raise crashed(CrewError, f"The {what} {name_of(function)}", error) from error


async def notify(step: Step, observer: Callable[..., Any] | None, value: Any) -> None:
    """Call a function that only watches, so its crash is a warning and the run goes on."""
    try:
        if observer:
            await call_back(step, "callback", observer, value)
    except CrewError as error:
        step.check()
        crash = error.__cause__ or error
        step.warn_of(f"The callback {name_of(observer)} raised {type(crash).__name__}.", crash)


async def outlasting_siblings(
    step: Step, work: Coroutine[Any, Any, T], *, in_thread: bool = False
) -> T:
    """Await an effect. A failure beside it lets it finish; any other interruption abandons it."""
    # Then no sibling can fail, and the wait cannot resist a cancel.
    if in_thread and step.context.is_alone:
        try:
            return await work
        except asyncio.CancelledError:
            _abandon(step)
            raise
    running = asyncio.create_task(work)
    try:
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            if not _is_waited_for(step):
                raise
            if task := asyncio.current_task():
                task.uncancel()  # The wave's latch stops this task at its next gate instead.
            await asyncio.wait([running])
    except asyncio.CancelledError:
        _abandon(step)
        running.cancel()
        running.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([running], timeout=_CLEANUP_SECONDS)
        raise
    return running.result()


def _abandon(step: Step) -> None:
    step.stop(step.stop_reason() or RunCancelled("The run was cancelled."))


def _is_waited_for(step: Step) -> bool:
    return any(isinstance(each.stopped, SiblingFailed) for each in step.lineage())


def is_async(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    function = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(function, FunctionType) and not vars(function):  # No decorator has marked it.
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    call = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def name_of(function: object) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__)


def takes_second(function: Callable[..., Any], *names: str) -> bool:
    """Whether it has a second parameter with no default, or with one of these names."""
    try:
        second = list(inspect.signature(function).parameters.values())[1]
    except (ValueError, IndexError):  # Some built-ins have no signature.
        return False
    if second.kind not in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD):
        return False
    return second.default is second.empty or second.name in names


# Threads that a function starts


def running_step() -> Step | None:
    """Work that a tool left running in the background is on its own once the tool has returned."""
    step = enclosing_step.get()
    return step if step and (not step.has_ended or step.stopped) else None


def starting_context(thread: threading.Thread) -> contextvars.Context:
    """The context variables of the step that started `thread`. Empty if no step did."""
    return getattr(thread, _STARTED_IN, contextvars.Context())


def refuse_stray_kickoff() -> None:
    """For a kickoff that has no enclosing step and no `run_id`."""
    thread = origin().thread if blocking_call.get() else threading.current_thread()
    step = starting_context(thread).get(enclosing_step)
    if step and step.is_recorded and not step.has_ended:
        step.child("kickoff")  # It has no result, so that of `step` is never stored.
        # An exception in a thread is only printed, so the run is ended as well.
        raise step.end_run(
            ConfigError(
                f"A thread that {step.name!r} started has made a kickoff outside the journalled "
                "run, so a resume would repeat its effects. Use a ThreadPoolExecutor, or "
                "Thread(target=contextvars.copy_context().run, args=[function]); or give that "
                "kickoff a run_id= and a journal of its own."
            )
        )


@functools.cache
def _follow_threads() -> None:
    from concurrent.futures import ThreadPoolExecutor

    submit: Callable[..., Any] = ThreadPoolExecutor.submit
    start = threading.Thread.start

    @functools.wraps(submit)
    def submit_in_context(
        pool: Any, job: Callable[..., Any], /, *args: Any, **keywords: Any
    ) -> Any:
        # Another interpreter's jobs are pickled, and a context cannot be.
        if not running_step() or type(pool).__name__ == "InterpreterPoolExecutor":
            return submit(pool, job, *args, **keywords)
        context = contextvars.copy_context()
        context.run(pool_job.set, PoolJob())
        token = enclosing_step.set(None)  # A worker that is started now belongs to the pool.
        try:
            return submit(pool, context.run, job, *args, **keywords)
        finally:
            enclosing_step.reset(token)

    @functools.wraps(start)
    def start_marked(thread: threading.Thread) -> None:
        if running_step() and not thread.name.startswith("crewai_py"):
            setattr(thread, _STARTED_IN, contextvars.copy_context())
        start(thread)

    ThreadPoolExecutor.submit = submit_in_context  # type: ignore[method-assign]
    threading.Thread.start = start_marked  # type: ignore[assignment, method-assign]
