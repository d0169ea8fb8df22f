// Whatever comes from the server is put on the page as text, by `make` and `textContent` alone.

const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const pretty = (value) => JSON.stringify(value, null, 2);
const isOpen = (session) => ["running", "paused"].includes(session.status);
const isReviewer = () => me.role === "reviewer";
const collection = () => (isReviewer() ? "reviews" : "sessions");
const idOf = (session) => session.id ?? session.session_id;
const pathOf = (id) => `${collection()}/${encodeURIComponent(id)}`;

// A request that takes another's place cannot be decided for this long, so that a click that was
// meant for one never lands on the next.
const HOLD_MS = 1000;

let token = sessionStorage.getItem("token") ?? "";
let me = {};
let crews = [];
let pages = 1;
let listed = "";
let watching = new AbortController();
let hadRequests = false;
let holding;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

function badge({ status, stalled, pending = [] }) {
  if (stalled) return make("span", "badge paused", "held up");
  const waiting = pending.some((request) => request.can_decide) ? "waiting for you" : "waiting";
  return make("span", `badge ${status}`, status === "paused" ? waiting : status);
}

function when(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], today ? { timeStyle: "short" } : { dateStyle: "medium" });
}

// The server

async function call(path, { body, headers, ...options } = {}) {
  const reply = await fetch(`api/v1/${path}`, {
    ...options,
    ...(body && { method: "POST", body: JSON.stringify(body) }),
    headers: { ...headers, ...(token && { authorization: `Bearer ${token}` }) },
  });
  if (reply.ok) return reply;
  const { error = `The server answered ${reply.status}.`, session_id } = await reply.json().catch(() => ({}));
  if (reply.status === 401) signOut(token && error);
  throw Object.assign(new Error(error), { status: reply.status, session_id });
}

// A long number keeps its digits, or a person would approve one order and pay for another.
const exact = (_, value, { source } = {}) =>
  source && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value;

const api = async (path, options) => JSON.parse(await (await call(path, options)).text(), exact);

function complain(error) {
  if (error.name === "AbortError" || error.status === 401) return;
  $("notice").textContent = error.status ? error.message : "Cannot reach the server.";
}

// An EventSource cannot send a token, so the stream is read here.
async function* frames(id, signal) {
  for (let seen = "0"; !signal.aborted; await sleep(1000)) {
    try {
      const headers = { "last-event-id": seen };
      const reply = await call(`stream/${encodeURIComponent(id)}`, { headers, signal });
      if (reply.status === 204) return;
      const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
        const events = (rest + chunk.value).split("\n\n");
        rest = events.pop();
        for (const found of events.map((event) => /^id: (\d+)\ndata: (.*)$/.exec(event))) {
          if (!found || signal.aborted) continue;
          seen = found[1];
          yield JSON.parse(found[2]);
        }
      }
    } catch (error) {
      if ([401, 404].includes(error.status)) return;
    }
  }
}

// A form whose buttons wait for `action`, and which shows what went wrong with it.
function onSubmit(form, action) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    const buttons = form.querySelectorAll("button");
    const problem = form.querySelector(".problem");
    problem.textContent = "";
    buttons.forEach((button) => (button.disabled = true));
    await action(event.submitter).catch((error) => (problem.textContent = error.message));
    buttons.forEach((button) => (button.disabled = false));
  };
}

// A labelled box for a value of `schema`: text as it is, and anything else as JSON.
function field(label, schema = {}) {
  const box = Object.assign(make("textarea", ""), { rows: 2, placeholder: schema.description ?? "" });
  const isText = schema.type === "string";
  const hint = isText ? "" : ` (${schema.type ?? "any"}, as JSON)`;
  const read = () => {
    if (!box.value.trim()) return undefined;
    try {
      return isText ? box.value : JSON.parse(box.value, exact);
    } catch {
      throw new Error(`${label}: this is not valid JSON.`);
    }
  };
  return { element: make("label", "", label + hint, box), read };
}

// Signing in

async function enter() {
  me = await api("me");
  crews = isReviewer() ? [] : (await api("crews")).crews;
  sessionStorage.setItem("token", token);
  $("token").value = "";
  $("sign-in").hidden = true;
  $("app").hidden = false;
  $("sign-out").hidden = !token;
  $("me").textContent = isReviewer() ? `${me.name}, reviewer` : "";
  $("filter").hidden = $("progress").hidden = isReviewer();
  $("no-runs").textContent = isReviewer() ? "Nothing waits for you." : "No runs here.";
  $("new").hidden = !crews.length;
  $("crew").replaceChildren(...crews.map(({ name }) => new Option(name, name)));
  route();
}

function signOut(reason) {
  token = listed = "";
  sessionStorage.clear();
  watching.abort();
  for (const id of ["me", "runs", "title", "facts", ...RUN_PARTS]) $(id).replaceChildren();
  $("app").hidden = $("sign-out").hidden = true;
  $("sign-in").hidden = false;
  $("refused").textContent = reason;
  $("token").focus();
}

// The list

async function showRuns() {
  const asked = () => [token, $("filter").value, location.hash].join();
  const [before, sessions] = [asked(), []];
  let next = "";
  for (let page = 0; page < pages && next !== null; page++) {
    const found = await api(`${collection()}?status=${$("filter").value}&before=${next}`);
    sessions.push(...found[collection()]);
    next = found.next;
  }
  if (before !== asked()) return;
  $("notice").textContent = "";
  $("more").hidden = !next;
  $("no-runs").hidden = sessions.length > 0;
  const unused = !sessions.length && !$("filter").value;
  const hints = isReviewer()
    ? ["Requests appear here as runs make them.", "Choose a request to decide on it."]
    : ["Your runs appear here as they start.", "Choose a run to see its progress."];
  $("hint").textContent = hints[unused ? 0 : 1];
  const state = JSON.stringify([sessions, location.hash]);
  if (state !== listed) $("runs").replaceChildren(...sessions.map(runLink)); // Or focus is lost.
  listed = state;
}

function runLink(session) {
  const link = make(
    "a",
    "",
    make("strong", "", session.title || session.session_id),
    badge(session),
    make("span", "quiet", [session.owner, session.crew || "Defined by its request"].filter(Boolean).join(" · ")),
    make("span", "quiet", when(session.started_at)),
  );
  link.href = `#run=${encodeURIComponent(idOf(session))}`;
  if (idOf(session) === chosen()) link.setAttribute("aria-current", "true");
  return make("li", "", link);
}

const chosen = () => new URLSearchParams(location.hash.slice(1)).get("run");
const refresh = () => $("app").hidden || showRuns().catch(complain);

function route() {
  watching.abort();
  watching = new AbortController();
  const starting = location.hash === "#new" && crews.length > 0;
  showPane(starting ? "start" : "hint");
  if (starting) showInputs();
  if (chosen()) watch(chosen(), watching.signal).catch(showMissing);
  refresh();
}

function showPane(name) {
  for (const pane of ["hint", "start", "missing", "run"]) $(pane).hidden = pane !== name;
}

function showMissing(error) {
  if (error.name === "AbortError") return;
  $("missing").textContent = error.status ? error.message : "Cannot load this run.";
  showPane("missing");
}

// A new run

function showInputs() {
  const crew = crews.find(({ name }) => name === $("crew").value);
  const fields = Object.entries(crew.inputs.properties ?? {}).map(([n, s]) => [n, field(n, s)]);
  $("about").textContent = crew.description;
  $("inputs").replaceChildren(...fields.map(([, { element }]) => element));
  onSubmit($("start"), async () => {
    const body = { inputs: Object.fromEntries(fields.map(([name, { read }]) => [name, read()])) };
    location.hash = `run=${encodeURIComponent(await start(crew.name, body))}`;
  });
}

// The key is kept, even over a reload, until the server has said which run it started.
async function start(crew, body) {
  const key = sessionStorage.getItem("start") ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  sessionStorage.setItem("start", key);
  const headers = { "idempotency-key": key };
  const answer = await api(`crews/${encodeURIComponent(crew)}/kickoff`, { body, headers }).catch((error) => {
    if (error.session_id) return error;
    throw error.status ? error : new Error("No answer came. Press Start again: it will not start twice.");
  });
  sessionStorage.removeItem("start");
  if (answer.status !== 422) return answer.session_id;
  refresh();
  throw new Error("Your last Start did arrive, with other inputs, and is in the list. Press Start to run this as well.");
}

// One run

const RUN_PARTS = ["late", "stalled", "request", "pending", "outcome", "decisions", "steps"];

async function watch(id, signal) {
  const steps = new Map();
  for (const part of RUN_PARTS) $(part).replaceChildren();
  hadRequests = false;
  let session = await load(id);
  scrollTo(0, 0);
  if (isReviewer()) {
    // The stream is the tenant's.
    while (isOpen(session) && (await sleep(1500), !signal.aborted)) {
      session = (!document.hidden && (await load(id).catch(complain))) || session;
    }
    return;
  }
  for await (const frame of frames(id, signal)) {
    showStep(steps, frame);
    if (!frame.type.startsWith("crew.") || frame.type.endsWith("started")) continue;
    await load(id).catch(complain);
    refresh();
  }
}

let loads = 0;
let shownLoad = 0;

async function load(id) {
  const [number, { signal }] = [++loads, watching];
  const session = await api(pathOf(id), { signal });
  session.decisions ??= (await api(`${pathOf(id)}/approvals`, { signal })).decisions;
  if (number > shownLoad && id === chosen()) {
    shownLoad = number;
    showRun(session);
  }
  return session;
}

function showRun(session) {
  const tokens = session.output?.usage.total_tokens;
  const facts = [session.owner && `Asked by ${session.owner}`, session.crew, session.session_id];
  facts.push(`started ${when(session.started_at)}`, tokens && `${tokens} tokens`);
  showPane("run");
  $("title").textContent = session.title || session.session_id;
  $("status").replaceChildren(badge(session));
  $("facts").textContent = facts.filter(Boolean).join(" · ");
  $("cancel").hidden = isReviewer() || !isOpen(session);
  $("stalled").textContent = session.stalled ?? "";
  if (Object.keys(session.inputs ?? {}).length && !$("request").firstChild) {
    $("request").append(make("section", "card", make("h3", "", "What was asked"), argumentsOf(session.inputs)));
  }
  $("outcome").replaceChildren(...(session.error || session.output ? [outcome(session)] : []));
  if ($("decisions").children.length !== session.decisions.length) {
    $("decisions").replaceChildren(...session.decisions.map(decisionCard));
  }
  showRequests(session);
}

// Cards that are still wanted stay, with whatever has been typed into them.
function showRequests(session) {
  const wanted = new Map(session.pending.map((request) => [request.id, request]));
  const gone = [...$("pending").children].filter((card) => !wanted.delete(card.dataset.id));
  gone.forEach((card) => card.remove());
  for (const request of wanted.values()) {
    const card = request.can_decide ? decisionForm(session, request) : waitingCard(request);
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

function outcome({ status, error, result, output }) {
  if (error) return make("section", `card ${status}`, make("p", "text", error));
  const typed = output.value !== null && typeof output.value === "object";
  const tasks = output.tasks.slice(0, -1).map(({ name, agent, status, raw }) =>
    make("details", "", make("summary", "", `${name} · ${agent}`), make("pre", "", raw || status)),
  );
  return make(
    "section",
    "card",
    make("h3", "", "Result"),
    typed ? make("pre", "", pretty(output.value)) : make("p", "text", result),
    ...output.warnings.map((warning) => make("p", "problem", warning)),
    ...tasks,
  );
}

const ASKING = {
  approval: ({ agent, tool }) => [`${agent ?? "The run"} wants to call ${tool}`, "Approve", "Deny"],
  in_doubt: ({ tool }) => [`${tool} was cut off, and may have done its work`, "Run it again", "Do not"],
  review: ({ task }) => [`Review the answer to ${task || "this step"}`, "Approve", "Send back"],
  question: ({ schema }) =>
    schema?.type === "boolean" ? ["A question", "Yes", "No"] : ["A question", "Answer", "Decline"],
};

// Characters that would hide or reorder what a person approves are spelled out.
const UNSEEN = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}]/gu;
const spelled = (text) => text.replace(UNSEEN, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);

function argumentsOf(values) {
  const rows = Object.entries(values).flatMap(([name, value]) => [
    make("dt", "quiet", spelled(name)),
    make("dd", "text", spelled(value && typeof value === "string" ? value : pretty(value))),
  ]);
  return make("dl", "", ...rows);
}

function decisionForm(session, request) {
  const [title, yes, no] = ASKING[request.kind](request);
  const answer = yes === "Answer" && field("Your answer", request.schema);
  const feedback = request.kind !== "question" && field("If not, tell the agent why", { type: "string" });
  const approve = make("button", "primary approve", yes);
  const card = make(
    "form",
    "card paused",
    make("h3", "", title),
    request.arguments && argumentsOf(request.arguments),
    make("p", "text", request.text),
    make("p", "quiet", request.problem),
    make("p", "quiet", request.expires_at && `Denied at ${new Date(request.expires_at).toLocaleString()}, if not answered.`),
    answer.element,
    feedback.element,
    make("p", "problem"),
    make("div", "row", approve, make("button", "deny", no)),
  );
  onSubmit(card, async (button) => {
    const body = { approve: button === approve, feedback: feedback ? feedback.read() : undefined };
    if (answer && body.approve) body.result = answer.read();
    $("late").textContent = "";
    await api(`${pathOf(idOf(session))}/approvals/${request.id}`, { body }).catch((error) => {
      if (![404, 409].includes(error.status)) throw error;
      if (idOf(session) !== chosen()) return;
      $("late").textContent = `Your “${button.textContent}” came too late, and did nothing. ${error.message}`;
    });
    await load(idOf(session));
    refresh();
  });
  return card;
}

const subjectOf = ({ kind, tool, task }) =>
  ({ review: `The answer to ${task || "this step"}`, question: "A question" })[kind] ?? `The call to ${tool}`;

function waitingCard(request) {
  const wait = request.kind === "in_doubt" ? "was cut off and may have done its work. It waits" : "waits";
  return make("section", "card paused", make("p", "", `${subjectOf(request)} ${wait} for a reviewer.`));
}

function decisionCard({ decision, ...request }) {
  const edited = decision.arguments || (decision.result !== undefined && request.kind !== "question");
  const verb = !decision.approve ? "denied" : request.kind === "question" ? "answered" : "approved";
  const verdict = `${verb}${edited ? " with changes" : ""}${decision.by ? ` by ${decision.by}` : ""}`;
  const tone = decision.approve ? "completed" : "failed";
  return make(
    "section",
    "card",
    make("p", "", `${subjectOf(request)} was `, make("span", `verdict ${tone}`, verdict)),
    request.arguments && argumentsOf(decision.arguments ?? request.arguments),
    make("p", "text quiet", decision.feedback),
  );
}

const STATES = { started: "running", finished: "completed", error: "failed" };

function showStep(steps, { type, payload = {}, error }) {
  const kind = type.split(".")[0];
  const end = type.split(".").pop();
  if (kind === "crew") {
    const state = { paused: "paused", stalled: "paused", resumed: "paused" }[end] ?? "stopped";
    for (const row of $("steps").querySelectorAll(".running, .paused")) {
      row.className = row.className.replace(/running|paused/, state);
    }
  }
  if (kind === "crew" || (kind === "agent" && !payload.step.includes("/delegation:"))) return;
  const inner = !["task", "flow"].includes(kind);
  const what = { llm: "Model", tool: "Tool", agent: "Coworker" }[kind];
  const row = make(
    "li",
    `${STATES[end] ?? end} ${inner ? "inner" : ""}`,
    make(inner ? "span" : "strong", "", what ?? payload.name),
    make("span", "quiet", what && payload.name),
    make("span", error ? "problem" : "quiet", error || (kind === "task" && payload.agent)),
    make("span", "quiet", payload.duration && `${payload.duration.toFixed(2)} s`),
  );
  row.dataset.step = payload.step;
  if (steps.has(payload.step)) steps.get(payload.step).replaceWith(row);
  else $("steps").insertBefore(row, placeFor(steps, payload.step));
  steps.set(payload.step, row);
}

// Tasks may run side by side, so a step goes at the end of its own task, not of the list.
function placeFor(steps, step) {
  for (let parent = step; (parent = parent.slice(0, Math.max(0, parent.lastIndexOf("/")))); ) {
    let row = steps.get(parent);
    if (!row) continue;
    do row = row.nextElementSibling;
    while (row?.dataset.step.startsWith(`${parent}/`));
    return row;
  }
  return null;
}

// Wiring

onSubmit($("sign-in"), async () => {
  token = $("token").value.trim();
  await enter();
});
$("sign-out").onclick = () => (signOut(""), (location.hash = ""));
$("new").onclick = () => (location.hash = "new");
$("crew").onchange = showInputs;
$("filter").onchange = () => ((pages = 1), refresh());
$("more").onclick = () => (pages++, refresh());
$("cancel").onclick = () => {
  if (!confirm("Cancel this run for good? A tool that has started is not stopped, and nothing is undone.")) return;
  const id = chosen();
  api(`${pathOf(id)}/cancel`, { method: "POST" }).then(() => load(id)).catch(complain);
};
// The second click of a double click was aimed at whatever was there before.
$("pending").onclick = (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
};
onhashchange = () => $("app").hidden || route();
setInterval(() => document.hidden || refresh(), 3000);
enter().catch((error) => (signOut($("refused").textContent), complain(error)));
