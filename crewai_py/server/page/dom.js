// Whatever comes from the server is put on the page as text, by `make` and `textContent` alone.

export const $ = (id) => document.getElementById(id);
export const pretty = (value) => JSON.stringify(value, null, 2);

export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

export const card = (tone, title, ...children) => make("section", `card ${tone}`, make("h3", "", title), ...children);

// Drawing a part again would lose the focus, the selection and what has been unfolded in it.
const drawnFrom = new WeakMap();

export function draw(part, data, makeChildren) {
  const state = JSON.stringify(data);
  if (drawnFrom.get(part) !== state) part.replaceChildren(...makeChildren().filter(Boolean));
  drawnFrom.set(part, state);
}

export function clear(...ids) {
  for (const part of ids.map($)) {
    part.replaceChildren();
    drawnFrom.delete(part);
  }
}

export function showPane(name) {
  for (const pane of ["hint", "start", "missing", "run"]) $(pane).hidden = pane !== name;
}

export function badge({ status, stalled, pending = [] }) {
  if (stalled) return make("span", "badge paused", "held up");
  if (pending.some((request) => request.can_decide)) return make("span", "badge paused", "waiting for you");
  return make("span", `badge ${status}`, status === "paused" ? "waiting" : status);
}

export function when(time, timeStyle = "short") {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], today ? { timeStyle } : { dateStyle: "medium", timeStyle });
}

export function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const tokens = (count) => count && `${count.toLocaleString()} tokens`;

// Characters that would hide or reorder what a person approves are spelled out.
const UNSEEN = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}]/gu;
const spelled = (text) => text.replace(UNSEEN, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);

export function byName(values) {
  const rows = Object.entries(values).flatMap(([name, value]) => [
    make("dt", "quiet", spelled(name)),
    make("dd", "text", spelled(value && typeof value === "string" ? value : pretty(value))),
  ]);
  return make("dl", "", ...rows);
}

// A form whose buttons wait for `action`, and which shows what went wrong with it.
export function onSubmit(form, action) {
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
