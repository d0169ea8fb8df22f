"""Files that a model is given: where they come from, and the form in which it reads them.

A file stays a `Document` of its own bytes in the history and in the journal. Only for a prompt does
it become an image, a PDF or text, since that depends on the model, which may change midway.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from crewai_py._util.frozen import changed
from crewai_py._util.json import Json, digest
from crewai_py._util.text import render
from crewai_py._util.threads import in_thread
from crewai_py.engine.history import MessageHistory, as_item, reference_to
from crewai_py.engine.spec import AgentSpec, CrewSpec, TaskSpec
from crewai_py.errors import ConfigError
from crewai_py.llm.messages import Document, FileSource, Image, Message, Sources
from crewai_py.run.step import Serializer, Step

# Loading. What was read is recorded, so a resume needs neither the files nor their paths.


class _Loaded(NamedTuple):
    documents: Sequence[Document]
    origins: Sequence[str]
    """For each, a digest of its name and its path."""


def _store(loaded: _Loaded) -> list[Json]:
    pairs = zip(loaded.documents, loaded.origins, strict=True)
    return [{"name": each.name, "url": each.as_url, "origin": origin} for each, origin in pairs]


def _load(stored: Sequence[Json]) -> _Loaded:
    documents = [Document.from_url(each["url"], each["name"]) for each in stored]
    return _Loaded(documents, [each["origin"] for each in stored])


_SERIALIZER = Serializer(_store, _load, is_effect=True)


async def load_files(parent: Step, sources: Sources) -> Sequence[Document]:
    """With no `sources`, those that an earlier attempt was given."""

    async def read(step: Step) -> _Loaded:
        documents = await in_thread(functools.partial(_read_all, sources))
        step.content["output"] = [each.name for each in documents]
        return _Loaded(documents, [*map(origin_of, sources)])

    step = parent.child("files")
    loaded = await step.run(read, _SERIALIZER)
    if sources and [*map(origin_of, sources)] != [*loaded.origins]:
        # An upload may well come again under another temporary path.
        now = await in_thread(functools.partial(_read_all, sources))
        if [each.data for each in now] != [each.data for each in loaded.documents]:
            raise step.diverged("The input files are not as recorded.", field="input_files")
    return loaded.documents


def _read_all(sources: Sources) -> list[Document]:
    return [Document.load(source, name) for name, source in sources]


def origin_of(named: tuple[str, FileSource]) -> str:
    name, source = named
    data = source.data if isinstance(source, Document) else source
    return digest(
        [name, hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else str(data)]
    )


def refuse_missing_files(crew: CrewSpec, has_begun: Callable[[TaskSpec], bool]) -> None:
    """Before any model is paid. A task may read what an earlier one writes."""
    written: set[Path | None] = set()
    for task in crew.tasks:
        paths = [Path(x) for _, x in task.file_sources if isinstance(x, str | os.PathLike)]
        for path in paths if paths and not (task.condition or has_begun(task)) else ():
            if not (os.path.lexists(path) or path.resolve() in written):
                raise ConfigError(
                    f"The task {task.name!r} has the input file {str(path)[:200]!r}, which does "
                    "not exist. Check the path."
                )
        written.add(task.output_file)


# Reading


async def make_readable(step: Step, agent: AgentSpec, history: MessageHistory) -> None:
    """Put the files that are in the history's prompt into the form that the agent's model reads."""
    for at, item in enumerate(history.items):
        if _needs_reading(item.message, agent):
            message = await _read_or_excused(step, agent, item.message)
            origin, tokens = item.origin or reference_to(item.message), as_item(message).tokens
            history.replace(at, item._replace(message=message, tokens=tokens, origin=origin))


async def _read_or_excused(step: Step, agent: AgentSpec, message: Message) -> Message:
    """A file that a tool has given is no reason to lose the rest of the agent's work."""
    try:
        return await in_thread(functools.partial(as_read_by, agent, message))
    except ConfigError as error:
        if not (message.answers or step.context.is_read_only):
            raise
        if message.answers and not step.context.is_read_only:
            step.warn(f"A file from the tool {message.answers.name!r} was left out.", str(error))
        names = ", ".join(each.name for each in message.documents)
        told = render(agent.prompts.files_unread, names=names)
        return changed(message, content=f"{message.content}\n\n{told}", documents=())


def as_read_by(agent: AgentSpec, message: Message) -> Message:
    """With its documents as text, images, and the PDFs that the model takes. It may block."""
    if not _needs_reading(message, agent):
        return message
    prompts = agent.prompts
    images = [each for each in message.documents if each.is_image]
    pdfs = [each for each in message.documents if _is_taken(each, agent)]
    parts = [
        render(prompts.file, name=each.name, text=_text_for(agent, each) or "(empty)")
        for each in message.documents
        if not (each.is_image or _is_taken(each, agent))
    ]
    parts.append(render(prompts.images_attached, names=", ".join(each.name for each in images)))
    parts.insert(0 if message.answers else len(parts), message.content)
    return changed(
        message,
        content="\n\n".join(each for each in parts if each),
        images=[*message.images, *(Image.load(each.data) for each in images)],
        documents=pdfs,
    )


def texts_in(history: MessageHistory) -> list[str]:
    """Of all its files that have any, as evidence for a guardrail. It may block."""
    texts = []
    for message in (*history.prompt.past.read_whole(), *history.added):
        for document in (each for each in message.documents if not each.is_image):
            with contextlib.suppress(ConfigError):
                texts.append(text_of(document))
    return texts


def _is_taken(document: Document, agent: AgentSpec) -> bool:
    return document.is_pdf and agent.llm.takes_documents and not agent.remote


def _needs_reading(message: Message, agent: AgentSpec) -> bool:
    return any(not _is_taken(each, agent) for each in message.documents)


def _text_for(agent: AgentSpec, document: Document) -> str:
    try:
        return text_of(document)
    except ConfigError as error:
        if not document.is_pdf:
            raise
        who = f"The agent {agent.role!r}" if agent.remote else f"The model {agent.llm.model}"
        raise ConfigError(f"{who} takes no PDFs, so it must be given their text. {error}") from None


@functools.lru_cache(maxsize=2)  # A conversation needs the same text for each of its turns.
def text_of(document: Document) -> str:
    from crewai_py.knowledge.readers import READERS, read_document

    # A name such as "main.py" or "v1.2" says nothing, and then the content decides.
    name, suffix = document.name, Path(document.name).suffix.lower()
    return read_document(document.data, name=name if suffix in READERS else name.replace(".", "_"))
