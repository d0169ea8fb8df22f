// What a run asks of people, and what they and its guardrails have decided.

import { api, idOf, isReviewer, pathOf } from "./api.js";
import { $, byName, card, clear, draw, make, onSubmit, when } from "./dom.js";
import { field } from "./fields.js";
import { verdictOf } from "./steps.js";

// A request that takes another's place cannot be decided for this long, so that a click that was
// meant for one never lands on the next.
const HOLD_MS = 1000;

const ASKING = {
  approval: ({ agent, tool }) => [`${agent ?? "The run"} wants to call ${tool}`, "Approve", "Deny"],
  in_doubt: ({ tool }) => [`${tool} was cut off, and may have done its work`, "Run it again", "Do not"],
  review: ({ task }) => [`Review the answer to ${task || "this step"}`, "Approve", "Send back"],
  question: ({ schema }) =>
    schema?.type === "boolean" ? ["A question", "Yes", "No"] : ["A question", "Answer", "Decline"],
};

let hadRequests = false;
let holding;

export function clearRequests() {
  hadRequests = false;
  clear("late", "pending", "decisions");
}

// Cards that are still wanted stay, with whatever has been typed into them.
export function showRequests(session, onDecided) {
  const wanted = new Map(session.pending.map((request) => [request.id, request]));
  const gone = [...$("pending").children].filter((card) => !wanted.delete(card.dataset.id));
  gone.forEach((card) => card.remove());
  for (const request of wanted.values()) {
    const card = request.can_decide ? decisionForm(session, request, onDecided) : waitingCard(request);
    card.dataset.id = request.id;
    $("pending").append(card);
  }
  if (hadRequests && (gone.length || wanted.size)) holdButtons();
  hadRequests ||= session.pending.length > 0;
}

function holdButtons() {
  const disable = (off) => $("pending").querySelectorAll("button").forEach((button) => (button.disabled = off));
  disable(true);
  clearTimeout(holding);
  holding = setTimeout(() => disable(false), HOLD_MS);
}

function decisionForm(session, request, onDecided) {
  const [title, yes, no] = ASKING[request.kind](request);
  const answer = yes === "Answer" && field("Your answer", request.schema);
  const readers = isReviewer() && request.tool ? `the agent and ${session.owner}` : "the agent";
  const feedback = request.kind !== "question" && field(`If not, tell ${readers} why`, { type: "string" });
  const approve = make("button", "primary approve", yes);
  const form = make(
    "form",
    "card paused",
    make("h3", "", title),
    request.arguments && byName(request.arguments),
    make("p", "text", request.text),
    make("p", "quiet", request.problem),
    make("p", "quiet", request.expires_at && `Denied at ${when(request.expires_at, "medium")}, if not answered.`),
    answer.element,
    feedback.element,
    make("p", "problem"),
    make("div", "row", approve, make("button", "deny", no)),
  );
  const place = location.hash;
  onSubmit(form, async (button) => {
    const body = { approve: button === approve, feedback: feedback ? feedback.read() : undefined };
    if (answer && body.approve) body.result = answer.read();
    $("late").textContent = "";
    await api(`${pathOf(idOf(session))}/approvals/${request.id}`, { body }).catch((error) => {
      if (![404, 409].includes(error.status)) throw error;
      if (location.hash !== place) return;
      $("late").textContent = `Your “${button.textContent}” came too late, and did nothing. ${error.message}`;
    });
    await onDecided();
  });
  return form;
}

const answerTo = (task) => `The answer to ${task || "this step"}`;
const subjectOf = ({ kind, tool, task }) =>
  ({ review: answerTo(task), question: "A question" })[kind] ?? `The call to ${tool}`;

function waitingCard(request) {
  const wait = request.kind === "in_doubt" ? "was cut off and may have done its work. It waits" : "waits";
  return make("section", "card paused", make("p", "", `${subjectOf(request)} ${wait} for a reviewer.`));
}

export function showDecisions({ decisions, rejections }) {
  const all = [...decisions, ...rejections].sort((a, b) => a.time.localeCompare(b.time));
  const rows = () => all.map((each) => (each.guardrail ? rejectionRow(each) : decisionRow(each)));
  draw($("decisions"), all, () => [all.length && card("", "Decisions", make("ol", "", ...rows()))]);
}

function decisionRow({ decision, time, ...request }) {
  const isQuestion = request.kind === "question";
  const result = decision.result !== undefined && { [isQuestion ? "answer" : "replaced by"]: decision.result };
  const verdict = verdictOf(decision, request.kind);
  const isEdited = decision.arguments || (result && !isQuestion);
  return row(
    `${subjectOf(request)} ${verdict === "expired" ? "was denied, since the request" : "was"}`,
    [decision.approve, verdict + (isEdited ? ", with changes" : "")],
    time,
    request.arguments && byName(decision.arguments ?? request.arguments),
    request.text && make("pre", "", request.text),
    result && byName(result),
    make("p", "text why", decision.feedback),
  );
}

function rejectionRow({ guardrail, task, feedback, time }) {
  const why = feedback === undefined ? make("p", "quiet", "A reviewer can see why.") : make("p", "text why", feedback);
  return row(`${answerTo(task)} was`, [false, `rejected by ${guardrail}`], time, why);
}

function row(subject, [isGood, verdict], time, ...details) {
  const what = make("p", "", `${subject} `, make("span", `verdict ${isGood ? "completed" : "failed"}`, verdict));
  return make("li", "", make("div", "row", what, make("time", "quiet", when(time))), ...details);
}

// The second click of a double click was aimed at whatever was there before.
$("pending").onclick = (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
};
