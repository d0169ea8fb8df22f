// Whatever comes from the server is put on the page as text, by `make` and `textContent` alone.

const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const pretty = (value) => JSON.stringify(value, null, 2);
const isOpen = (session) => ["running", "paused"].includes(session.status);
const pathOf = (id) => `sessions/${encodeURIComponent(id)}`;

let token = sessionStorage.getItem("token") ?? "";
let crews = [];
let pages = 1;
let listed = "";
let watching = new AbortController();

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

function badge(status) {
  return make("span", `badge ${status}`, status === "paused" ? "waiting for you" : status);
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
  const { error = `The server answered ${reply.status}.` } = await reply.json().catch(() => ({}));
  if (reply.status === 401) signOut(token && error);
  throw Object.assign(new Error(error), { status: reply.status });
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
  ({ crews } = await api("crews"));
  sessionStorage.setItem("token", token);
  $("token").value = "";
  $("sign-in").hidden = true;
  $("app").hidden = false;
  $("sign-out").hidden = !token;
  $("new").hidden = !crews.length;
  $("crew").replaceChildren(...crews.map(({ name }) => new Option(name, name)));
  route();
}

function signOut(reason) {
  token = listed = "";
  sessionStorage.removeItem("token");
  watching.abort();
  for (const id of ["runs", "title", "facts", "pending", "outcome", "steps"]) $(id).replaceChildren();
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
    const found = await api(`sessions?status=${$("filter").value}&before=${next}`);
    sessions.push(...found.sessions);
    next = found.next;
  }
  if (before !== asked()) return;
  $("notice").textContent = "";
  $("more").hidden = !next;
  $("no-runs").hidden = sessions.length > 0;
  const unused = !sessions.length && !$("filter").value;
  $("hint").textContent = unused ? "Your runs appear here as they start." : "Choose a run to see its progress.";
  const state = JSON.stringify([sessions, location.hash]);
  if (state !== listed) $("runs").replaceChildren(...sessions.map(runLink)); // Or focus is lost.
  listed = state;
}

function runLink(session) {
  const link = make(
    "a",
    "",
    make("strong", "", session.title || session.session_id),
    badge(session.status),
    make("span", "quiet", session.crew || "Defined by its request"),
    make("span", "quiet", when(session.started_at)),
  );
  link.href = `#run=${encodeURIComponent(session.session_id)}`;
  if (session.session_id === chosen()) link.setAttribute("aria-current", "true");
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
    const { session_id } = await api(`crews/${encodeURIComponent(crew.name)}/kickoff`, { body });
    location.hash = `run=${encodeURIComponent(session_id)}`;
  });
}

// One run

async function watch(id, signal) {
  const load = async () => showRun(await api(pathOf(id), { signal }));
  const steps = new Map();
  for (const part of ["pending", "outcome", "steps"]) $(part).replaceChildren();
  await load();
  scrollTo(0, 0);
  for await (const frame of frames(id, signal)) {
    showStep(steps, frame);
    if (!frame.type.startsWith("crew.") || frame.type.endsWith("started")) continue;
    await load().catch(complain);
    refresh();
  }
}

function showRun(session) {
  if (session.session_id !== chosen()) return;
  const tokens = session.output?.usage.total_tokens;
  const facts = [session.crew, session.session_id, `started ${when(session.started_at)}`];
  showPane("run");
  $("title").textContent = session.title || session.session_id;
  $("status").replaceChildren(badge(session.status));
  $("facts").textContent = [...facts, tokens && `${tokens} tokens`].filter(Boolean).join(" · ");
  $("cancel").hidden = !isOpen(session);
  $("outcome").replaceChildren(...(isOpen(session) ? [] : [outcome(session)]));
  // Cards that are still wanted stay, with whatever has been typed into them.
  const wanted = new Map(session.pending.map((request) => [request.id, request]));
  for (const card of [...$("pending").children]) wanted.delete(card.dataset.id) || card.remove();
  $("pending").append(...[...wanted.values()].map((request) => decision(session, request)));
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

function argumentsOf(request) {
  const rows = Object.entries(request.arguments).flatMap(([name, value]) => [
    make("dt", "quiet", spelled(name)),
    make("dd", "text", spelled(value && typeof value === "string" ? value : pretty(value))),
  ]);
  return make("dl", "", ...rows);
}

function decision(session, request) {
  const [title, yes, no] = ASKING[request.kind](request);
  const answer = yes === "Answer" && field("Your answer", request.schema);
  const feedback = request.kind !== "question" && field("If not, tell the agent why", { type: "string" });
  const approve = make("button", "primary approve", yes);
  const card = make(
    "form",
    "card paused",
    make("h3", "", title),
    request.arguments && argumentsOf(request),
    make("p", "text", request.text),
    make("p", "quiet", request.problem),
    make("p", "quiet", request.expires_at && `Denied at ${new Date(request.expires_at).toLocaleString()}, if not answered.`),
    answer.element,
    feedback.element,
    make("p", "problem"),
    make("div", "row", approve, make("button", "deny", no)),
  );
  card.dataset.id = request.id;
  onSubmit(card, async (button) => {
    const body = { approve: button === approve, feedback: feedback ? feedback.read() : undefined };
    if (answer && body.approve) body.result = answer.read();
    await api(`${pathOf(session.session_id)}/approvals/${request.id}`, { body });
    showRun(await api(pathOf(session.session_id)));
  });
  return card;
}

const STATES = { started: "running", finished: "completed", error: "failed" };

function showStep(steps, { type, payload = {}, error }) {
  const kind = type.split(".")[0];
  const end = type.split(".").pop();
  if (kind === "crew") {
    const state = { paused: "paused", resumed: "paused" }[end] ?? "stopped";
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
$("sign-out").onclick = () => signOut("");
$("new").onclick = () => (location.hash = "new");
$("crew").onchange = showInputs;
$("filter").onchange = () => ((pages = 1), refresh());
$("more").onclick = () => (pages++, refresh());
$("cancel").onclick = () => {
  if (!confirm("Cancel this run for good?")) return;
  api(`${pathOf(chosen())}/cancel`, { method: "POST" }).then(showRun, complain);
};
onhashchange = () => $("app").hidden || route();
setInterval(() => document.hidden || refresh(), 3000);
enter().catch((error) => (signOut($("refused").textContent), complain(error)));
