// A run's progress: a row for each task, step, call and decision in its stream.

import { $, clear, duration, make, tokens } from "./dom.js";

const STATES = { started: "running", finished: "completed", error: "failed", requested: "paused", rejected: "refused" };
const NOTES = { stopped: "stopped", skipped: "skipped", paused: "waiting" };
const LABELS = { llm: "Model", tool: "Tool", agent: "Coworker", guardrail: "Guardrail" };
const REQUESTS = { approval: "Approval", review: "Review", question: "Question", in_doubt: "Call in doubt" };
// The errors of a step that was cut short through no fault of its own.
const STOPS = ["SiblingFailed", "RunCancelled", "CancelledError"];

const rows = new Map(); // By the step's key, which is its path in the run.

export function clearSteps() {
  rows.clear();
  clear("steps");
}

// The names of the tasks and flow steps that have failed, less those that only hold such a one.
export function failedSteps() {
  const failed = [...$("steps").querySelectorAll(".failed:not(.inner)")];
  const isInnermost = ({ dataset }) => !failed.some((other) => other.dataset.step.startsWith(`${dataset.step}/`));
  return failed.filter(isInnermost).map((row) => row.firstChild.textContent);
}

export function verdictOf({ approve, by }, kind) {
  if (by === "(expired)") return "expired";
  const verb = kind === "question" ? ["declined", "answered"] : [kind === "review" ? "sent back" : "denied", "approved"];
  return verb[+approve] + (by ? ` by ${by}` : "");
}

export function showStep({ type, payload = {}, error }) {
  const [kind, end] = [type.split(".")[0], type.split(".").pop()];
  if (kind === "crew") return haltRows(["paused", "stalled", "resumed"].includes(end) ? "paused" : "stopped");
  if (kind === "warning") return;
  if (kind === "agent" && !/\/(delegation|handoff):[^/]*$/.test(payload.step)) return;
  const [state, note] = stateOf(kind, end, payload, error);
  const label = kind === "decision" ? REQUESTS[payload.name] : LABELS[kind];
  const { prompt_tokens = 0, completion_tokens = 0 } = payload.usage ?? {};
  const took = !["decision", "guardrail"].includes(kind) && end !== "paused" && payload.duration;
  const row = make(
    "li",
    `${state} ${label ? "inner" : ""}`,
    make(label ? "span" : "strong", "", label ?? payload.name),
    make("span", "quiet", kind === "task" ? payload.agent : label && kind !== "decision" && payload.name),
    make("span", "note", note),
    make("span", "quiet", [tokens(prompt_tokens + completion_tokens), took && duration(took)].filter(Boolean).join(" · ")),
  );
  row.dataset.step = payload.step;
  if (payload.pending) row.dataset.request = payload.pending[0].id;
  const parent = parentOf(payload.step);
  row.style.setProperty("--depth", parent ? +parent.style.getPropertyValue("--depth") + 1 : 0);
  if (rows.has(payload.step)) rows.get(payload.step).replaceWith(row);
  else $("steps").insertBefore(row, parent && rowAfter(parent));
  rows.set(payload.step, row);
}

// A run acts on a decision only once the work beside the request is done.
export function showDecided(decisions) {
  for (const row of $("steps").querySelectorAll(":scope:has(.running) .paused[data-request]")) {
    const made = decisions.find(({ id }) => id === row.dataset.request);
    if (!made) continue;
    row.querySelector(".note").textContent = `${verdictOf(made.decision, made.kind)}; goes on when the running steps end`;
  }
}

function stateOf(kind, end, { approved, by, name }, error) {
  if (end === "made") return [approved ? "completed" : "refused", verdictOf({ approve: approved, by }, name)];
  if (kind === "guardrail") return ["refused", "rejected the answer"];
  if (end === "refused") return ["refused", "not run"];
  const state = STOPS.includes(error) ? "stopped" : (STATES[end] ?? end);
  return [state, NOTES[state] ?? error];
}

// A worker that dies, or a cancel, leaves steps whose end is never told.
function haltRows(state) {
  for (const row of $("steps").querySelectorAll(".running, .paused")) {
    row.className = row.className.replace(/running|paused/, state);
    row.querySelector(".note").textContent = NOTES[state];
  }
}

function parentOf(step) {
  for (let key = step; (key = key.slice(0, Math.max(0, key.lastIndexOf("/")))); ) {
    if (rows.has(key)) return rows.get(key);
  }
  return null;
}

// Tasks may run side by side, so a step goes at the end of its own task, not of the list.
function rowAfter(parent) {
  let row = parent.nextElementSibling;
  while (row?.dataset.step.startsWith(`${parent.dataset.step}/`)) row = row.nextElementSibling;
  return row;
}
