// One run, kept up to date for as long as it is shown.

import { api, call, frames, isFinal, isReviewer, pathOf, seesAll } from "./api.js";
import { $, badge, byName, card, clear, draw, duration, make, pretty, showPane, tokens, when } from "./dom.js";
import { clearRequests, showDecisions, showRequests } from "./requests.js";
import { clearSteps, failedSteps, showDecided, showStep } from "./steps.js";

// The stream does not tell of everything: a worker may die, or another person decide.
const POLL_MS = 2000;

const isOpen = (session) => ["running", "paused"].includes(session.status);

export function clearRun() {
  clear("title", "facts", "run-id", "trouble", "outcome", "request");
  clearRequests();
  clearSteps();
}

// Until `signal` is aborted. `onChange` is called when the run's place in a list may have changed.
export function watch(id, signal, onChange) {
  let session, timer, loading, history;
  let isStale = false;
  let told = 0; // How many things the stream has told of that belong in `history`.

  // One load at a time, so that an older answer never replaces a newer one.
  function update() {
    isStale = true;
    loading ??= (async () => {
      while (isStale && !signal.aborted) {
        isStale = false;
        clearTimeout(timer);
        const goesOn = await load().then(() => isOpen(session), failed);
        if (goesOn) timer = setTimeout(poll, POLL_MS);
      }
    })().finally(() => (loading = null));
    return loading;
  }

  function poll() {
    if (document.hidden && !signal.aborted) timer = setTimeout(poll, POLL_MS);
    else update();
  }

  const standing = (run) => JSON.stringify(run && [run.status, run.stalled, run.pending]);

  async function load() {
    const latest = await api(pathOf(id), { signal });
    const hasMoved = standing(latest) !== standing(session);
    // To list the decisions the server reads the whole run, so they are not polled.
    if (!isReviewer() && (hasMoved || history.asOf < told)) {
      history = { asOf: told, ...(await api(`${pathOf(id)}/approvals`, { signal })) };
    }
    signal.throwIfAborted();
    if (!session) {
      scrollTo(0, 0);
      follow();
    } else if (hasMoved) onChange();
    session = { ...history, ...latest };
    show(session, update);
  }

  // Says whether to try again.
  function failed(error) {
    if (signal.aborted) return false;
    if (session && !isFinal(error)) $("trouble").textContent = `${error.message} This may be out of date. Trying again…`;
    else showMissing(isFinal(error) ? error.message : `${error.message} Trying again…`);
    return !isFinal(error);
  }

  async function follow() {
    for await (const frame of frames(id, signal)) {
      showStep(frame);
      if (frame.type.startsWith("crew.")) showOutcome(session); // It names the steps that failed.
      if (!isOpen(session) || !/^(crew|decision|guardrail|warning)/.test(frame.type)) continue;
      if (!frame.type.startsWith("crew.")) told++;
      update();
    }
  }

  clearRun();
  $("cancel").onclick = () => cancel(id).then(update, complain);
  $("report").onclick = () => openReport(id).catch(complain);
  update();
}

const complain = (error) => ($("late").textContent = error.message);

function showMissing(message) {
  $("missing").textContent = message;
  showPane("missing");
}

async function cancel(id) {
  if (!confirm("Cancel this run for good? A tool that has started is not stopped, and nothing is undone.")) return;
  await api(`${pathOf(id)}/cancel`, { method: "POST" });
}

// A link could not send the token. The tab is opened first, while the click still allows that.
async function openReport(id) {
  const tab = open();
  if (!tab) throw new Error("The browser did not let this page open a tab for the report.");
  try {
    tab.location = URL.createObjectURL(await (await call(`${pathOf(id)}/report`)).blob());
  } catch (error) {
    tab.close();
    throw error;
  }
}

function show(session, onDecided) {
  const { owner, started_at, finished_at, inputs, definition } = session;
  const facts = [
    owner && `Asked by ${owner}`,
    `Started ${when(started_at, "medium")}`,
    finished_at && `Ended after ${duration((new Date(finished_at) - new Date(started_at)) / 1000)}`,
    tokens((session.output ?? session.partial)?.usage.total_tokens),
  ];
  showPane("run");
  $("trouble").textContent = "";
  $("cancel").hidden = isReviewer() || !isOpen(session);
  $("report").hidden = !seesAll();
  $("status").replaceChildren(badge(session));
  draw($("title"), session.crew, () => [session.crew || "A crew that its request defined"]);
  draw($("facts"), facts, () => [facts.filter(Boolean).join(" · ")]);
  draw($("run-id"), session.run_id, () => ["Run id ", make("code", "", session.run_id), " · Session ", make("code", "", session.session_id)]);
  const asked = definition ? Object.fromEntries(definition.tasks.map((task, n) => [`Task ${n + 1}`, task.description])) : inputs;
  draw($("request"), asked, () => [Object.keys(asked).length && card("", "What was asked", byName(asked))]);
  showRequests(session, onDecided);
  showOutcome(session);
  showDecisions(session);
  showDecided(session.decisions);
}

function showOutcome(session) {
  const { status, stalled, error, cause, output, partial, warnings = [] } = session;
  const failed = status === "failed" ? failedSteps() : [];
  const heading = status === "cancelled" ? "Cancelled" : failed.length ? `Failed in ${failed.join(", ")}` : "Failed";
  draw($("outcome"), [status, stalled, cause, heading, warnings], () => [
    stalled && troubleCard("paused", "Held up", stalled, session),
    error && troubleCard(status, heading, error, session),
    output && resultCard(session),
    warnings.length && card("paused", "Problems on the way", ...warnings.flatMap(problemOf)),
    partial && doneCard(partial.tasks.filter((task) => task.status === "completed")),
  ]);
}

function troubleCard(tone, heading, message, { cause, owner }) {
  if (!cause) return card(tone, heading, make("p", "text", message));
  return card(tone, heading, make("pre", "", cause), make("p", "text quiet", owner && `${owner} was told: ${message}`));
}

const problemOf = ({ text, cause }) => [make("p", "text", text), make("pre", "", cause)];

function resultCard({ result, output }) {
  const isTyped = output.value !== null && typeof output.value === "object";
  return card(
    "",
    "Result",
    isTyped ? make("pre", "", pretty(output.value)) : make("p", "text", result),
    ...output.warnings.map((warning) => make("p", "problem", warning)),
    ...output.tasks.slice(0, -1).map(answerOf),
  );
}

function doneCard(tasks) {
  const answers = tasks.map((task) => Object.assign(answerOf(task), { open: true }));
  return tasks.length && card("", "What was done", ...answers);
}

function answerOf({ name, agent, status, raw }) {
  return make("details", "", make("summary", "", `${name} · ${agent}`), make("pre", "", raw || status));
}
