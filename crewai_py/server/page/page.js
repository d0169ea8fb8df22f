// Signing in, the list of runs, and starting one.

import { api, caller, collection, idOf, isFinal, isReviewer, sleep } from "./api.js";
import { $, badge, clear, draw, make, onSubmit, showPane, when } from "./dom.js";
import { fieldsOf } from "./fields.js";
import { clearRun, watch } from "./run.js";

// By its label: a filter's query, and what is said if it finds nothing.
const TENANTS_FILTERS = {
  All: ["", "No runs yet."],
  Waiting: ["status=paused", "No runs are waiting."],
  Running: ["status=running", "No runs are running."],
  Completed: ["status=completed", "No runs have completed."],
  Failed: ["status=failed", "No runs have failed."],
  Cancelled: ["status=cancelled", "No runs were cancelled."],
};
const REVIEWERS_FILTERS = {
  Waiting: ["show=waiting", "Nothing waits for you."],
  Failed: ["show=failed", "No runs have failed."],
  All: ["show=all", "No runs here have needed a reviewer."],
};

let crews = [];
let pages = 1;
let watching = new AbortController();

const filters = () => (isReviewer() ? REVIEWERS_FILTERS : TENANTS_FILTERS);
const filter = () => filters()[$("filter").querySelector(":checked").value];
const chosen = () => new URLSearchParams(location.hash.slice(1)).get("run");
const choose = (id) => (location.hash = `run=${encodeURIComponent(id)}`);

function complain(error) {
  if (error.status !== 401) $("notice").textContent = error.message;
}

// Signing in

async function enter() {
  Object.assign(caller, await api("me"));
  crews = isReviewer() ? [] : (await api("crews")).crews;
  sessionStorage.setItem("token", caller.token);
  $("token").value = "";
  $("sign-in").hidden = true;
  $("app").hidden = false;
  $("sign-out").hidden = !caller.token;
  $("me").textContent = isReviewer() ? `${caller.name}, reviewer` : "";
  $("hint").textContent = isReviewer() ? "Choose a run to decide on it, or to see why it failed." : "Choose a run to see its progress.";
  $("filter").replaceChildren(...Object.keys(filters()).map(filterButton));
  $("find").hidden = !isReviewer();
  $("new").hidden = !crews.length;
  $("crew").replaceChildren(...crews.map(({ name }) => new Option(name, name)));
  pages = 1;
  route();
}

// The token stays over a reload, and must outlast a server that is away just then.
async function enterAgain() {
  for (; ; await sleep(2000)) {
    try {
      return await enter();
    } catch (error) {
      complain(error);
      if (isFinal(error)) return signOut($("refused").textContent);
    }
  }
}

function signOut(reason) {
  caller.token = "";
  sessionStorage.clear();
  watching.abort();
  clear("me", "runs", "inputs");
  clearRun();
  $("app").hidden = $("sign-out").hidden = true;
  $("sign-in").hidden = false;
  $("refused").textContent = reason;
  $("token").focus();
}

// The list

function filterButton(value, index) {
  const button = Object.assign(make("input", ""), { type: "radio", name: "filter", value, checked: !index });
  return make("label", "", button, value);
}

async function showRuns() {
  const asked = () => [caller.token, filter()[0], location.hash].join();
  const [before, sessions] = [asked(), []];
  let next = "";
  for (let page = 0; page < pages && next !== null; page++) {
    const found = await api(`${collection()}?${filter()[0]}&before=${next}`);
    sessions.push(...found[collection()]);
    next = found.next;
  }
  if (before !== asked()) return;
  $("notice").textContent = "";
  $("more").hidden = !next;
  $("no-runs").textContent = sessions.length ? "" : filter()[1];
  draw($("runs"), [sessions, location.hash, new Date().getDate()], () => sessions.map(runLink));
}

function runLink(session) {
  const { title, crew, owner } = session;
  const about = [owner, title && (crew || "Defined by its request")].filter(Boolean);
  const link = make(
    "a",
    "",
    make("strong", "", title || crew),
    badge(session),
    make("span", "quiet", about.join(" · ") || session.session_id),
    make("time", "quiet", when(session.started_at)),
  );
  link.href = `#run=${encodeURIComponent(idOf(session))}`;
  if ([idOf(session), session.run_id].includes(chosen())) link.setAttribute("aria-current", "true");
  return make("li", "", link);
}

const refresh = () => $("app").hidden || showRuns().catch(complain);

function route() {
  watching.abort();
  watching = new AbortController();
  const starting = location.hash === "#new" && crews.length > 0;
  showPane(starting ? "start" : "hint");
  if (starting) showInputs();
  if (chosen()) watch(chosen(), watching.signal, refresh);
  refresh();
}

// A new run

function showInputs() {
  const crew = crews.find(({ name }) => name === $("crew").value);
  const { elements, read } = fieldsOf(crew.inputs);
  $("about").textContent = crew.description;
  $("inputs").replaceChildren(...elements);
  $("no-inputs").hidden = crew.kind !== "flow" || elements.length > 0;
  $("start").querySelector(".problem").textContent = "";
  onSubmit($("start"), async () => choose(await start(crew.name, { inputs: read() })));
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

// Wiring

caller.onRefused = signOut;
onSubmit($("sign-in"), async () => {
  caller.token = $("token").value.trim();
  await enter();
});
$("find").onsubmit = (event) => {
  event.preventDefault();
  choose($("wanted").value.trim());
};
$("sign-out").onclick = () => (signOut(""), (location.hash = ""));
$("new").onclick = () => (location.hash = "new");
$("crew").onchange = showInputs;
$("filter").onchange = () => ((pages = 1), refresh());
$("more").onclick = () => (pages++, refresh());
onhashchange = () => $("app").hidden || route();
setInterval(() => document.hidden || refresh(), 3000);
enterAgain();
