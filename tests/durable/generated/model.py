"""A model that does a program's jobs. Its reply depends on the request alone.

A tool's result is a receipt, and an answer lists all the receipts that the model has seen. So a
result that is lost, or given to other work, shows in the answers.
"""

import re

from crewai_py import ModelError
from crewai_py.testing import ToolCall

from .programs import Job, parts_of
from .receipts import receipt, receipts_in

DRAFT, FEEDBACK = "DRAFT", "Redo it."
_ASKED = re.compile(r"(job\w+) for (\w+)\.")
_MOST_TURNS = 12


def asked_for(request):
    """The id of the job, and its case."""
    return _ASKED.findall(" ".join(m.content for m in request.messages if m.role == "user"))[-1]


def turns_in(request):
    return sum(message.role == "assistant" for message in request.messages)


class Model:
    def __init__(self, program):
        self.parts = {part.id: part for part in parts_of(program)}

    def reply(self, request):
        if request.purpose == "review":
            return {"approved": f"<result>\n{DRAFT}" not in request.text, "feedback": FEEDBACK}
        id, case = asked_for(request)
        job = self.parts[id]
        if request.purpose == "assign":
            return {"assignments": [self.share(each, case) for each in job.shares or [job]]}
        was_rejected = FEEDBACK in request.text
        actions = job.actions + (job.after_rejection if was_rejected else [])
        calls = self.next_calls(actions, case, request)
        if calls and turns_in(request) < _MOST_TURNS:
            return calls
        if job.fails:
            return ModelError("This job always fails.")
        seen = sorted({receipt(id, case), *receipts_in(request.text)})
        return " ".join([DRAFT if job.drafts and not was_rejected else "Done", *seen])

    def share(self, job, case):
        return {"agent": self.parts[job.agent].role, "instructions": f"Do {job.id} for {case}."}

    def next_calls(self, actions, case, request):
        """As a real model would, it tries again when told of a tool's or a coworker's new name."""
        results = [each for each in request.messages if each.answers]
        not_run = ("There is no", "Make it again")
        done = [_work_in(r.answers) for r in results if not any(x in r.content for x in not_run)]
        calls = []
        for action in actions:
            call = self.call_for(action, case)
            if call and _work_in(call) not in done:
                calls.append(call)
                if isinstance(action, Job) or not action.with_next:
                    break
        return calls

    def call_for(self, action, case):
        if isinstance(action, Job):
            role, request = self.share(action, case).values()
            return ToolCall("delegate_to_coworker", {"coworker": role, "request": request})
        tool = self.parts.get(action.tool)
        return tool and ToolCall(tool.name, {"item": action.id, "case": case})


def _work_in(call):
    return call.arguments.get("request") or call.arguments
