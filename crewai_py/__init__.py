"""Teams of AI agents, on the standard library alone. Each name loads on first use."""

from typing import TYPE_CHECKING

from crewai_py._util.lazy import lazy_names

if TYPE_CHECKING:
    from crewai_py.agent import Agent
    from crewai_py.conversation import Conversation
    from crewai_py.crew import Crew, Process
    from crewai_py.engine.batch import BatchOutput, Row
    from crewai_py.engine.policies import AgenticLoop, Guardrail, HistoryPolicy, Hooks
    from crewai_py.engine.prompts import Prompts
    from crewai_py.errors import (
        ConfigError,
        CrewError,
        GuardrailError,
        JournalError,
        LimitExceeded,
        ModelError,
        OutcomeUnknown,
        OutputError,
        RunBusy,
        RunCancelled,
        RunDiverged,
        RunNotFound,
        RunPaused,
        StopRun,
        ToolError,
    )
    from crewai_py.flow import Flow
    from crewai_py.grounding import grounded
    from crewai_py.knowledge.readers import read_document
    from crewai_py.knowledge.rows import read_rows
    from crewai_py.llm.base import BaseLLM
    from crewai_py.llm.provider import LLM
    from crewai_py.outputs import CrewOutput, Fact, TaskOutput, ToolTrace, Usage
    from crewai_py.run.calling import RunContext
    from crewai_py.run.cancel import CancelToken
    from crewai_py.run.events import Event, Progress
    from crewai_py.run.limits import Limits, RateLimit
    from crewai_py.run.listeners import RedactingFilter
    from crewai_py.run.stream import RunStream
    from crewai_py.task import Stage, Task
    from crewai_py.tools.base import Tool, ToolContext, ToolResult, tool
    from crewai_py.trials import Scorecard, ScoredRun

__all__ = [
    "LLM",
    "Agent",
    "AgenticLoop",
    "BaseLLM",
    "BatchOutput",
    "CancelToken",
    "ConfigError",
    "Conversation",
    "Crew",
    "CrewError",
    "CrewOutput",
    "Event",
    "Fact",
    "Flow",
    "Guardrail",
    "GuardrailError",
    "HistoryPolicy",
    "Hooks",
    "JournalError",
    "LimitExceeded",
    "Limits",
    "ModelError",
    "OutcomeUnknown",
    "OutputError",
    "Process",
    "Progress",
    "Prompts",
    "RateLimit",
    "RedactingFilter",
    "Row",
    "RunBusy",
    "RunCancelled",
    "RunContext",
    "RunDiverged",
    "RunNotFound",
    "RunPaused",
    "RunStream",
    "Scorecard",
    "ScoredRun",
    "Stage",
    "StopRun",
    "Task",
    "TaskOutput",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "ToolTrace",
    "Usage",
    "grounded",
    "read_document",
    "read_rows",
    "tool",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".agent": "Agent",
        ".conversation": "Conversation",
        ".crew": "Crew Process",
        ".engine.batch": "BatchOutput Row",
        ".engine.policies": "AgenticLoop Guardrail HistoryPolicy Hooks",
        ".engine.prompts": "Prompts",
        ".errors": "ConfigError CrewError GuardrailError LimitExceeded ModelError "
        "OutcomeUnknown OutputError JournalError RunBusy RunCancelled "
        "RunDiverged RunNotFound RunPaused StopRun ToolError",
        ".flow": "Flow",
        ".grounding": "grounded",
        ".knowledge.readers": "read_document",
        ".knowledge.rows": "read_rows",
        ".llm.base": "BaseLLM",
        ".llm.provider": "LLM",
        ".outputs": "Fact CrewOutput TaskOutput ToolTrace Usage",
        ".run.calling": "RunContext",
        ".run.cancel": "CancelToken",
        ".run.events": "Event Progress",
        ".run.limits": "Limits RateLimit",
        ".run.listeners": "RedactingFilter",
        ".run.stream": "RunStream",
        ".task": "Stage Task",
        ".tools.base": "Tool tool ToolContext ToolResult",
        ".trials": "Scorecard ScoredRun",
    },
)
