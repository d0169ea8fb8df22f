"""Answers `import crewai` with modules that are made from a table of CrewAI's names."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from crewai_py._util.checks import suggestion
from crewai_py.compat import dotenv
from crewai_py.errors import ConfigError

__version__ = "1.15.30"
"""That of the CrewAI whose behaviour is followed."""

_ROOTS = ("crewai", "crewai_tools")


def install() -> None:
    """Make `crewai` and `crewai_tools` resolve to this library, and load the project's `.env`.

    An installed CrewAI is passed over. A second call does nothing.
    """
    if _FINDER in sys.meta_path:
        return
    if loaded := [name for name in _ROOTS if sys.modules.get(name)]:
        raise ConfigError(
            f"{loaded[0]} has already been imported, and its classes cannot be mixed with ours. "
            "Call crewai_py.compat.install() above the program's other imports."
        )
    dotenv.load_dotenv()
    # Projects import it without depending on it, because it came with CrewAI.
    if "dotenv" not in sys.modules and not importlib.util.find_spec("dotenv"):
        sys.modules["dotenv"] = dotenv
    sys.meta_path.insert(0, _FINDER)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _ROOTS:
            return None
        if _homes_in(name) is None:
            # `from crewai import Missing` ends here too, since every module is a package. Had
            # the error a `name`, Python would put its own words in place of ours.
            raise ModuleNotFoundError(_lacking(name))
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name, "CrewAI's names, provided by crewai_py.compat.")

    def exec_module(self, module: ModuleType) -> None:
        names = _homes_in(module.__name__) or ()
        vars(module)["__all__"] = [name for name in names if not name.startswith("_")]


_FINDER = _Finder()


class _Module(ModuleType):
    """Each name loads on first use."""

    def __getattr__(self, name: str) -> Any:
        homes, full = _homes_in(self.__name__) or {}, f"{self.__name__}.{name}"
        if home := homes.get(name) or (name.endswith("Event") and homes.get("BaseEvent")):
            module, _, original = home.partition(":")
            value = getattr(importlib.import_module(module, __package__), original or name)
        elif _homes_in(full) is not None:
            value = importlib.import_module(full)
        else:
            raise AttributeError(_lacking(full))
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing `crewai.flow.human_feedback` must not hide the function of that name.
        if not (isinstance(value, _Module) and name in (_homes_in(self.__name__) or ())):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self.__all__})


@functools.cache
def _homes_in(module: str) -> dict[str, str] | None:
    """For each name of a module of CrewAI's, its home. None if there is no such module."""
    for pattern, homes in _MODULES.items():
        if re.fullmatch(pattern, module):
            return {name: home for home, names in homes.items() for name in names.split()}
    return None


def _lacking(dotted: str) -> str:
    """The message for a name that is not here, with what to use instead."""
    import difflib

    module, _, name = dotted.rpartition(".")
    instead = next(advice for pattern, advice in _INSTEAD.items() if re.search(pattern, dotted))
    # Tools' names are alike, so a name that was probably meant must be very close.
    nearest = difflib.get_close_matches(name, _homes_in(module) or (), n=1, cutoff=0.9)
    meant = suggestion(name, nearest) if nearest else ""
    return f"crewai_py.compat has no {dotted}. {instead} {meant}".strip()


_PART = r"(\.[a-z][a-z_]*)"
_TOOLS = {".base_tool": "BaseTool EnvVar Tool tool"}
_FLOW = {
    ".flow": "Flow FlowState router persist",
    "crewai_py.flow": "start listen or_ and_",
    ".flow_feedback": "human_feedback HumanFeedbackResult HumanFeedbackConfig flow_config "
    "HumanFeedbackProvider ConsoleProvider InputProvider InputResponse FlowConfig",
    ".flow_pending": "HumanFeedbackPending PendingFeedbackContext",
    ".flow_models": "HumanFeedbackCollapseError",
    ".flow_conversation": "ConversationConfig RouterConfig",
    ".flow_messages": "ConversationState ConversationMessage ConversationEvent AgentMessage "
    "ChatState ConversationalConfig ConversationalInputs append_message set_state_field "
    "get_conversation_messages get_conversational_config input_history_to_messages "
    "message_to_llm_dict normalize_kickoff_inputs prepare_conversational_turn receive_user_message",
    ".events": "crewai_event_bus",
}

# A pattern for module names, and the names that such a module has, by their home here.
_MODULES: dict[str, dict[str, str]] = {
    "crewai": {
        ".crew": "Agent Crew Task",
        ".models": "LLM BaseLLM",
        ".outputs": "CrewOutput TaskOutput",
        ".flow": "Flow",
        ".checkpoints": "CheckpointConfig",
        ".knowledge": "Knowledge",
        ".importer": "__version__",
        "crewai_py": "Process",
    },
    r"crewai\.agent(\.core)?": {".crew": "Agent"},
    r"crewai\.agents(\.agent_builder(\.base_agent)?)?": {".crew:Agent": "BaseAgent"},
    r"crewai\.agents\.parser": {".outputs": "AgentAction AgentFinish"},
    r"crewai\.crew": {".crew": "Crew", ".outputs": "CrewOutput"},
    r"crewai\.crews(\.crew_output)?": {".outputs": "CrewOutput"},
    r"crewai\.process": {"crewai_py": "Process"},
    r"crewai\.task": {".crew": "Task", ".outputs": "TaskOutput"},
    r"crewai\.tasks(\.(task_output|output_format))?": {".outputs": "TaskOutput OutputFormat"},
    r"crewai\.tasks\.conditional_task": {".crew": "ConditionalTask"},
    r"crewai\.tasks\.llm_guardrail": {".crew": "LLMGuardrail"},
    r"crewai\.types(\.usage_metrics)?": {".outputs": "UsageMetrics"},
    r"crewai\.(llm|llms(\.base_llm)?)": {".models": "LLM BaseLLM"},
    r"crewai\.project(\.(annotations|crew_base))?": {
        ".crew": "CrewBase crew",
        "crewai_py.project": "agent task llm tool callback cache_handler output_json "
        "output_pydantic before_kickoff after_kickoff",
    },
    r"crewai\.tools(\.base_tool)?": _TOOLS,
    r"crewai\.flow(\.(flow|runtime|human_feedback|input_provider|flow_config|conversation(al)?"
    r"|async_feedback(\.(types|providers))?))?|crewai\.experimental(\.conversational)?": _FLOW,
    r"crewai\.flow\.persistence(\.(base|decorators|sqlite|factory))?": {
        ".flow_persistence": "persist FlowPersistence SQLiteFlowPersistence "
        "default_flow_persistence set_flow_persistence_factory"
    },
    r"crewai\.flow\.flow_context": {
        ".flow_context": "current_flow_id current_flow_name current_flow_method_name"
    },
    r"crewai\.state(\.checkpoint_config|\.provider(\.(json|sqlite)_provider)?)?": {
        ".checkpoints": "CheckpointConfig CheckpointEventType JsonProvider SqliteProvider"
    },
    r"crewai\.types\.streaming": {
        ".streaming": "CrewStreamingOutput FlowStreamingOutput StreamChunk StreamChunkType "
        "ToolCallChunk StreamFrame StreamChannel StreamSession AsyncStreamSession"
    },
    r"crewai\.hooks(\.(decorators|tool_hooks|llm_hooks))?": {
        ".hooks": "ToolCallHookContext LLMCallHookContext clear_all_global_hooks "
        + " ".join(
            f"{point} register_{point}_hook unregister_{point}_hook clear_{point}_hooks"
            for point in (
                "before_tool_call",
                "after_tool_call",
                "before_llm_call",
                "after_llm_call",
            )
        )
    },
    # Any other name that ends in "Event" is looked up beside BaseEvent.
    r"crewai(\.utilities)?\.events(\.types)?(\.(\w+_events|\w*event_(bus|listener)))?": {
        ".events": "BaseEvent BaseEventListener CrewAIEventsBus crewai_event_bus"
    },
    r"crewai\.knowledge(\.knowledge|\.source(\.\w+_source)?)?": {
        ".knowledge": "Knowledge BaseKnowledgeSource StringKnowledgeSource TextFileKnowledgeSource "
        "CSVKnowledgeSource JSONKnowledgeSource ExcelKnowledgeSource PDFKnowledgeSource "
        "CrewDoclingSource"
    },
    r"crewai\.knowledge\.knowledge_config": {".memory": "KnowledgeConfig"},
    rf"crewai\.memory(\.(long_term|short_term|entity){_PART}?)?": {
        ".memory": "LongTermMemory ShortTermMemory EntityMemory"
    },
    r"crewai\.memory\.storage(\.(rag|ltm_sqlite)_storage)?": {
        ".memory": "RAGStorage LTMSQLiteStorage"
    },
    r"crewai\.mcp(\.(config|filters))?": {
        ".tools": "MCPServerStdio MCPServerHTTP MCPServerSSE create_static_tool_filter"
    },
    r"crewai\.utilities(\.paths)?": {".storage": "db_storage_path"},
    r"crewai\.utilities\.exceptions(\.context_window_exceeding_exception)?": {
        ".models:LLMContextLengthExceededError": "LLMContextLengthExceededError "
        "LLMContextLengthExceededException"
    },
    rf"crewai_tools(\.tools{_PART}*|\.adapters(\.mcp_adapter)?)?": {
        **_TOOLS,
        ".tools": "MCPServerAdapter",
        ".toolkit": "CodeInterpreterTool "
        "FileReadTool FileWriterTool DirectoryReadTool "
        "RagTool WebsiteSearchTool PDFSearchTool CSVSearchTool TXTSearchTool "
        "DOCXSearchTool JSONSearchTool MDXSearchTool DirectorySearchTool "
        "SerperDevTool SerperScrapeWebsiteTool ScrapeWebsiteTool BraveSearchTool",
    },
}

# The first pattern that is found in a dotted name says what to use.
_INSTEAD = {
    r"^crewai_tools.*(Scrape|Crawl|crawl|Spider|Browser|Selenium)": "Use ScrapeWebsiteTool.",
    r"^crewai_tools.*(Serp|Tavily|EXA|Exa|Brave|Linkup)": (
        "Use SerperDevTool, BraveSearchTool or crewai_py.tools.WebSearchTool."
    ),
    r"^crewai_tools.*Search": "Fetch the text yourself, and add() it to a RagTool.",
    r"^crewai_tools|\.tools\.": "Write it as a function with @tool, or pass a LangChain tool.",
    r"(?i)memory|\.rag": "Pass memory=True, or a crewai_py.memory.Memory.",
    r"(?i)knowledge": "Pass knowledge=crewai_py.knowledge.Knowledge(...).",
    r"(?i)checkpoint|RuntimeState": "Pass journal=crewai_py.journal.SQLiteJournal(path).",
    r"(?i)guardrail": "Pass a function or a sentence as guardrail=.",
    r"(?i)planning": "Pass Agent(reasoning=True) or Crew(planning=True).",
    r"\.hooks": "Use @before_tool_call and its kin, or pass hooks=crewai_py.Hooks(...).",
    r"\.mcp": "Pass tool_filter= a list of names, or a function of the tool's definition.",
    r"\.llms": 'Use LLM(model="provider/name").',
    r"\.telemetry": "Nothing is sent anywhere, so remove the code that turns it off.",
    r"(?i)pipeline": "Kick the crews off in the steps of a Flow.",
    r"\.a2a": "Use crewai_py.a2a.RemoteAgent to call an agent, and A2AApp to serve one.",
    r"\.cli": "There is no command line. Call the crew's methods.",
    "": "The page docs/migration.md lists what there is.",
}
