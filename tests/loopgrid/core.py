"""A fake LoopGrid Core, which holds clients to the documented order, keys and limits."""

import json
import threading

from tests.support.server import Response

KEY = "lg_secret_4f9a"
REVIEWS = ("human_approved", "human_rejected")
TOOL_EVENTS = ("tool_requested", "tool_executed")
ACTORS = {
    "model_completed": "agent",
    "policy_evaluated": "policy",
    "outcome_observed": "system",
    **dict.fromkeys(REVIEWS, "human"),
    **dict.fromkeys(TOOL_EVENTS, "tool"),
}


class Core:
    """A handler for `serve`. `fault`, if set, sees each request first and may answer it."""

    def __init__(self):
        self.decisions = {}  # The events of each, by its id.
        self.repeats = 0
        self.refusals = []
        self.fault = None
        self._by_key = {}
        self._lock = threading.Lock()

    def __call__(self, request):
        return (self.fault and self.fault(request)) or self.answer(request)

    def types(self, decision_id):
        return [event["event_type"] for event in self.decisions[decision_id]]

    def payloads(self, decision_id, event_type):
        events = self.decisions[decision_id]
        return [event["payload"] for event in events if event["event_type"] == event_type]

    def answer(self, request):
        if request.headers.get("x-loopgrid-key") != KEY:
            return self._refuse(401, f"Bad key {request.headers.get('x-loopgrid-key')}")
        if len(request.body) > 2_000_000:
            return self._refuse(413, "Too large")
        body = json.loads(request.body.decode(), parse_constant=lambda name: 1 / 0)
        assert len(body.get("idempotency_key") or "") <= 160
        with self._lock:
            match request.method, request.path.split("/")[1:]:
                case "POST", ["api", "v1", "decisions"]:
                    return self._create(body)
                case "POST", ["api", "v1", "decisions", id, "events"] if id in self.decisions:
                    return self._append(id, body)
            return self._refuse(404, "Not found")

    def _create(self, body):
        assert body["decision_type"]
        key = body.get("idempotency_key")
        if key in self._by_key:
            self.repeats += 1
            return Response(json=self._by_key[key] | {"idempotent_replay": True})
        decision_id = f"dec_{len(self.decisions) + 1}"
        self.decisions[decision_id] = []
        return self._keep(key, {"decision_id": decision_id, "idempotent_replay": False})

    def _append(self, decision_id, body):
        assert body["actor_type"] == ACTORS[body["event_type"]]
        key = body.get("idempotency_key")
        if first := self._by_key.get(key):  # Bodies are not compared.
            if first["decision_id"] != decision_id:
                return self._refuse(409, {"code": "idempotency_conflict"})
            self.repeats += 1
            return Response(json=first)
        if code := self._out_of_order(decision_id, body["event_type"]):
            return self._refuse(409, {"code": code, "message": "Out of order."})
        self.decisions[decision_id].append(body)
        return self._keep(key, {"decision_id": decision_id, **body})

    def _out_of_order(self, decision_id, new):
        types = set(self.types(decision_id))
        policy = next((p["decision"] for p in self.payloads(decision_id, "policy_evaluated")), "")
        needs_review, reviewed = policy == "human_approval_required", types.intersection(REVIEWS)
        barred = policy in ("blocked", "block") or "human_rejected" in types
        rules = [
            (["policy_evaluated"], policy, "policy_already_evaluated"),
            (REVIEWS, not policy, "review_without_policy"),
            (REVIEWS, not needs_review, "review_not_required"),
            (REVIEWS, reviewed, "review_already_recorded"),
            (TOOL_EVENTS, barred, "action_blocked"),
            (
                [*TOOL_EVENTS, "outcome_observed"],
                needs_review and not reviewed,
                "approval_required",
            ),
            (
                ["outcome_observed"],
                policy and not barred and "tool_executed" not in types,
                "execution_missing",
            ),
        ]
        return next((code for events, broken, code in rules if new in events and broken), None)

    def _keep(self, key, reply):
        if key:
            self._by_key[key] = reply
        return Response(json=reply)

    def _refuse(self, status, detail):
        self.refusals.append(detail["code"] if status == 409 else status)
        return Response(status, json={"detail": detail})
