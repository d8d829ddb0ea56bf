// The page's requests. Whatever they throw has a message for the user.

import { askForKey, keyHeaders } from "./key.js";
import { CUT_OFF, UNREACHABLE, explain } from "./problems.js";

export async function fetchModels(signal) {
  const response = await request("page/models", { signal });
  return response.json();
}

export async function fetchMarkdown(text, isWhole) {
  const response = await request("page/markdown", { body: { text, is_whole: isWhole }, mayAskForKey: false });
  return response.json();
}

/** Yields the events that answers.py describes, in lists of those that came together. */
export async function* fetchAnswer(body, signal) {
  const response = await request("page/chat", { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let isWhole = false;
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done && isWhole) return;
    if (done) throw new Error(CUT_OFF);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    const events = lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
    yield events.filter((event) => !event.error);
    const failure = events.find((event) => event.error);
    if (failure) throw new Error(explain(response.status, failure.error));
    if (events.some((event) => event.type === "end")) isWhole = true;
  }
}

async function request(path, options) {
  const { body, signal, mayAskForKey = true } = options;
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: keyHeaders(),
    body: body && JSON.stringify(body, withWholeCharacters),
    signal,
  }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (mayAskForKey && (await askForKey())) return request(path, options);
    throw new Error("The server needs its API key. Send a message to be asked for it again.");
  }
  const refusal = await response.json().catch(() => ({})); // a proxy's is no JSON
  throw new Error(explain(response.status, refusal.error));
}

function withWholeCharacters(name, value) {
  return typeof value === "string" ? value.toWellFormed() : value;
}
