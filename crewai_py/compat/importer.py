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

_ROOTS = ("crewai", "crewai_tools", "crewai_files")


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


_PART = r"(\.[a-z][a-z0-9_]*)"
# Programs annotate an embedder's settings with these, whether or not we have a client for it.
_EMBEDDER_TYPES = " ".join(
    f"{provider}ProviderSpec {provider}ProviderConfig"
    for provider in (
        *("Azure", "Bedrock", "Cohere", "Custom", "GenerativeAi", "HuggingFace", "Instructor"),
        *("Jina", "Ollama", "ONNX", "OpenAI", "OpenCLIP", "OpenRouter", "Oracle", "Roboflow"),
        *("SentenceTransformer", "Text2Vec", "VertexAI", "VoyageAI", "WatsonX"),
    )
)
_TOOLS = {
    ".base_tool": "BaseTool EnvVar Tool tool CrewStructuredTool ToolUsageLimitExceededError",
    ".tool_failure": "ToolFailure ToolFailurePolicy ToolFailureReason ToolFailureRecord "
    "ToolExecutionFailedError",
}
_FLOW = {
    ".flow.base": "Flow FlowState start router persist",
    ".flow.expressions": "Expression ExpressionError",
    ".flow.graph": "listen or_ and_",
    ".flow.feedback": "human_feedback HumanFeedbackResult HumanFeedbackConfig flow_config "
    "HumanFeedbackProvider ConsoleProvider InputProvider InputResponse FlowConfig",
    ".flow.pending": "HumanFeedbackPending PendingFeedbackContext",
    ".flow.models": "HumanFeedbackCollapseError",
    ".flow.conversation": "ConversationConfig RouterConfig",
    ".flow.messages": "ConversationState ConversationMessage ConversationEvent AgentMessage "
    "ChatState ConversationalConfig ConversationalInputs append_message set_state_field "
    "get_conversation_messages get_conversational_config input_history_to_messages "
    "message_to_llm_dict normalize_kickoff_inputs prepare_conversational_turn receive_user_message",
    ".events": "crewai_event_bus",
}

# A pattern for module names, and the names that such a module has, by their home here.
_MODULES: dict[str, dict[str, str]] = {
    "crewai": {
        ".agent": "Agent PlanningConfig",
        ".task": "Task LLMGuardrail",
        ".crew": "Crew",
        ".models": "LLM BaseLLM",
        ".outputs": "CrewOutput TaskOutput",
        ".flow.base": "Flow",
        ".checkpoints": "CheckpointConfig",
        ".knowledge": "Knowledge",
        ".memory": "Memory",
        ".importer": "__version__",
        "crewai_py": "Process",
    },
    r"crewai\.agent(\.core|\.planning_config)?": {".agent": "Agent PlanningConfig"},
    r"crewai\.lite_agent(_output)?": {".outputs": "LiteAgentOutput", ".agent": "LiteAgent"},
    r"crewai\.agents\.agent_adapters(\.base_(agent|tool|converter)_adapter)?": {
        ".adapters": "BaseAgentAdapter BaseToolAdapter BaseConverterAdapter"
    },
    r"crewai\.tools\.agent_tools(\.agent_tools)?": {".adapters": "AgentTools"},
    r"crewai\.utilities\.converter": {".adapters": "Converter ConverterError"},
    r"crewai\.utilities\.(prompts|i18n)": {".prompts": "Prompts I18N", ".prompts:I18N": "get_i18n"},
    r"crewai\.security(\.fingerprint|\.security_config)?": {
        ".identity": "Fingerprint SecurityConfig"
    },
    r"crewai\.skills(\.loader|\.models)?": {
        ".skills": "Skill discover_skills activate_skill load_skill load_skills"
    },
    r"crewai\.a2a(\.config|\.updates|\.auth(\.client_schemes|\.schemas)?)?": {
        ".a2a": "A2AClientConfig A2AServerConfig StreamingConfig PollingConfig "
        "PushNotificationConfig BearerTokenAuth HTTPBasicAuth APIKeyAuth OAuth2ClientCredentials",
        ".a2a:A2AClientConfig": "A2AConfig",
    },
    "crewai_files": {
        ".files": "File ImageFile PDFFile TextFile AudioFile VideoFile FilePath FileUrl FileBytes "
        "FileStream"
    },
    r"crewai\.agents(\.agent_builder(\.base_agent)?)?": {".agent:Agent": "BaseAgent"},
    r"crewai\.agents\.parser": {".outputs": "AgentAction AgentFinish"},
    r"crewai\.crew": {".crew": "Crew", ".outputs": "CrewOutput"},
    r"crewai\.crews(\.crew_output)?": {".outputs": "CrewOutput"},
    r"crewai\.process": {"crewai_py": "Process"},
    r"crewai\.task": {".task": "Task", ".outputs": "TaskOutput"},
    r"crewai\.tasks(\.(task_output|output_format))?": {".outputs": "TaskOutput OutputFormat"},
    r"crewai\.tasks\.conditional_task": {".task": "ConditionalTask"},
    r"crewai\.tasks\.llm_guardrail": {".task": "LLMGuardrail"},
    r"crewai\.types(\.usage_metrics)?": {".outputs": "UsageMetrics"},
    r"crewai\.(llm|llms(\.(base_llm|context_window))?)": {
        ".llm": "LLM CONTEXT_WINDOW_USAGE_RATIO",
        ".base_llm": "BaseLLM llm_call_context",
        ".interception": "LLMCallBlockedError",
    },
    rf"crewai\.llms\.providers({_PART}(\.completion)?)?": {
        ".llm": "OpenAICompletion AnthropicCompletion AzureCompletion GeminiCompletion "
        "BedrockCompletion SnowflakeCompletion OpenAICompatibleCompletion"
    },
    r"crewai\.llms\.hooks(\.base)?": {".base_llm": "BaseInterceptor"},
    r"crewai\.utilities\.llm_utils": {".models": "create_llm"},
    r"crewai\.utilities\.string_utils": {".tools:snake_case": "sanitize_tool_name"},
    r"crewai\.project(\.(annotations|crew_base))?": {
        ".crew": "CrewBase crew",
        "crewai_py.project": "agent task llm tool callback cache_handler output_json "
        "output_pydantic before_kickoff after_kickoff",
        ".json_project": "load_crew load_crew_and_kickoff load_agent load_agent_from_definition "
        "strip_jsonc_comments",
    },
    r"crewai\.project\.(json|crew)_loader": {
        ".json_project": "load_crew load_crew_and_kickoff load_crew_from_definition load_agent "
        "load_agent_from_definition validate_crew_project JSONCrewProject find_crew_json_file "
        "find_json_project_file load_jsonc_file parse_jsonc strip_jsonc_comments",
        ".project_code": "JSONProjectError JSONProjectValidationError",
    },
    r"crewai\.tools(\.(base_tool|structured_tool|tool_failure))?": _TOOLS,
    r"crewai\.flow(\.(flow|runtime|dsl|expressions|human_feedback|input_provider|flow_config|conversation(al)?"
    r"|async_feedback(\.(types|providers))?))?|crewai\.experimental(\.conversational)?": _FLOW,
    r"crewai\.flow\.persistence(\.(base|decorators|sqlite|factory))?": {
        ".flow.persistence": "persist FlowPersistence SQLiteFlowPersistence "
        "default_flow_persistence set_flow_persistence_factory"
    },
    r"crewai\.flow\.(flow|conversational)_definition": {
        ".flow.definition": "FlowDefinition FlowMethodDefinition FlowConfigDefinition "
        "FlowPersistenceDefinition FlowHumanFeedbackDefinition FlowConversationalDefinition "
        "FlowConversationalRouterDefinition FlowStateDefinition FlowDictStateDefinition "
        "FlowPydanticStateDefinition FlowJsonSchemaStateDefinition FlowUnknownStateDefinition "
        "FlowActionDefinition FlowAtomicActionDefinition FlowCodeActionDefinition "
        "FlowToolActionDefinition FlowCrewActionDefinition FlowAgentActionDefinition "
        "FlowExpressionActionDefinition FlowScriptActionDefinition FlowEachActionDefinition "
        "FlowEachStepDefinition"
    },
    # A declaration that CrewAI has written names the built-in steps of a conversation by it.
    r"crewai\.(flow|experimental)\.conversational_mixin": {
        ".flow.conversation:Conversational": "_ConversationalMixin"
    },
    r"crewai\.flow\.flow_context": {
        ".flow.context": "current_flow_id current_flow_name current_flow_method_name"
    },
    r"crewai\.state(\.checkpoint_config|\.provider(\.(json|sqlite)_provider)?)?": {
        ".checkpoints": "CheckpointConfig CheckpointEventType JsonProvider SqliteProvider"
    },
    r"crewai\.state\.runtime": {".events": "RuntimeState"},
    r"crewai\.types\.streaming": {
        ".streaming": "CrewStreamingOutput FlowStreamingOutput StreamChunk StreamChunkType "
        "ToolCallChunk StreamFrame StreamChannel StreamSession AsyncStreamSession"
    },
    r"crewai\.hooks(\.(decorators|tool_hooks|llm_hooks|contexts|dispatch))?": {
        ".interception:register_hook": "register",
        ".interception:unregister_hook": "unregister",
        ".interception:clear_hooks": "clear",
        ".interception:clear_all_hooks": "clear_all",
        ".interception": "on InterceptionPoint HookAborted EXECUTION_BOUNDARY_POINTS dispatch "
        "register_hook unregister_hook get_hooks clear_hooks clear_all_hooks scoped_hooks "
        "register_scoped InterceptionContext ExecutionStartContext InputContext OutputContext "
        "ExecutionEndContext StepContext ToolCallHookContext LLMCallHookContext "
        "clear_all_global_hooks clear_all_llm_call_hooks clear_all_tool_call_hooks "
        + " ".join(
            f"{point} register_{point}_hook unregister_{point}_hook clear_{point}_hooks "
            f"get_{point}_hooks"
            for point in (
                "before_tool_call",
                "after_tool_call",
                "before_llm_call",
                "after_llm_call",
            )
        ),
    },
    # Any other name that ends in "Event" is looked up beside BaseEvent.
    r"crewai(\.utilities)?\.events(\.types)?(\.(\w+_events|\w*event_\w+|depends))?": {
        ".events": "BaseEvent BaseEventListener CrewAIEventsBus crewai_event_bus Depends "
        "CircularDependencyError LLMCallType LLMEventBase"
    },
    r"crewai\.knowledge(\.knowledge|\.source(\.\w+_source)?)?": {
        ".knowledge": "Knowledge",
        ".knowledge_sources": "BaseKnowledgeSource BaseFileKnowledgeSource StringKnowledgeSource "
        "TextFileKnowledgeSource CSVKnowledgeSource JSONKnowledgeSource ExcelKnowledgeSource "
        "PDFKnowledgeSource CrewDoclingSource",
    },
    r"crewai\.knowledge\.(knowledge_config|storage(\.(base_)?knowledge_storage)?)": {
        ".knowledge": "KnowledgeConfig KnowledgeStorage BaseKnowledgeStorage"
    },
    r"crewai\.utilities\.constants": {
        ".knowledge_sources": "KNOWLEDGE_DIRECTORY",
        ".defaults": "NOT_SPECIFIED",
    },
    r"crewai\.rag(\.embeddings(\.factory)?)?": {".embedders": "build_embedder"},
    r"crewai\.rag\.core(\.base_embeddings_callable)?": {".embedders": "EmbeddingFunction"},
    rf"crewai\.rag\.embeddings\.(types|providers({_PART}(\.types)?)?)": {
        "builtins:dict": f"EmbedderConfig ProviderSpec {_EMBEDDER_TYPES}"
    },
    r"crewai\.memory(\.(unified_memory|memory_scope|types|utils))?": {
        ".memory": "Memory MemoryScope MemorySlice LongTermMemory ShortTermMemory EntityMemory",
        ".memory_records": "MemoryRecord MemoryMatch ScopeInfo MemoryConfig join_scope_paths "
        "compute_composite_score normalize_scope_path sanitize_scope_name",
    },
    rf"crewai\.memory\.(long_term|short_term|entity){_PART}?": {
        ".memory": "LongTermMemory ShortTermMemory EntityMemory"
    },
    r"crewai\.memory\.storage(\.(rag|ltm_sqlite|lancedb)_storage)?": {
        ".memory": "LanceDBStorage RAGStorage LTMSQLiteStorage"
    },
    r"crewai\.mcp(\.(config|filters))?": {
        ".mcp_servers": "MCPServerStdio MCPServerHTTP MCPServerSSE create_static_tool_filter "
        "create_dynamic_tool_filter ToolFilterContext"
    },
    r"crewai\.utilities(\.paths)?": {".storage": "db_storage_path", ".prompts": "Prompts I18N"},
    r"crewai\.utilities\.exceptions(\.context_window_exceeding_exception)?": {
        ".models:LLMContextLengthExceededError": "LLMContextLengthExceededError "
        "LLMContextLengthExceededException"
    },
    rf"crewai_tools(\.tools{_PART}*|\.adapters(\.mcp_adapter)?)?": {
        **_TOOLS,
        ".mcp_servers": "MCPServerAdapter",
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
    r"\.rag\.embeddings": "Pass embedder= a dict with a provider, or a function of texts.",
    r"(?i)memory|\.rag": "Pass memory=True or a crewai.Memory, whose storage= takes our stores.",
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
