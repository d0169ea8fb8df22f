// Calls to the server, as whoever has signed in.

export const caller = { token: sessionStorage.getItem("token") ?? "", onRefused() {} };

export const isReviewer = () => caller.role === "reviewer";
// Causes and reports. A caller with no name is the developer, under `insecure_dev`.
export const seesAll = () => isReviewer() || caller.name === null;
export const collection = () => (isReviewer() ? "reviews" : "sessions");
export const idOf = (session) => session.id ?? session.session_id;
export const pathOf = (id) => `${collection()}/${encodeURIComponent(id)}`;

export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
// Whether asking again cannot help. It can if the server or its journal is away, or it is busy.
export const isFinal = ({ status }) => status >= 400 && status < 500 && ![408, 429].includes(status);

export async function call(path, { body, headers, ...options } = {}) {
  const reply = await fetch(`api/v1/${path}`, {
    ...options,
    ...(body && { method: "POST", body: JSON.stringify(body) }),
    headers: { ...headers, ...(caller.token && { authorization: `Bearer ${caller.token}` }) },
  }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("Cannot reach the server.");
  });
  if (reply.ok) return reply;
  const { error = `The server answered ${reply.status}.`, session_id } = await reply.json().catch(() => ({}));
  if (reply.status === 401) caller.onRefused(caller.token && error);
  throw Object.assign(new Error(error), { status: reply.status, session_id });
}

// A long number keeps its digits, or a person would approve one order and pay for another.
const exact = (_, value, { source } = {}) =>
  source && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value;

export const parse = (text) => JSON.parse(text, exact);
export const api = async (path, options) => parse(await (await call(path, options)).text());

// An EventSource cannot send a token, so the stream is read here.
export async function* frames(id, signal) {
  const path = isReviewer() ? `${pathOf(id)}/stream` : `stream/${encodeURIComponent(id)}`;
  for (let seen = "0"; !signal.aborted; await sleep(1000)) {
    try {
      const reply = await call(path, { headers: { "last-event-id": seen }, signal });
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
      if (isFinal(error)) return;
    }
  }
}
