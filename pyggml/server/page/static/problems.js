// What went wrong, in words.

import { byId } from "./dom.js";

export const UNREACHABLE = "The server cannot be reached. Check that pyggml serve is running, and try again.";
export const CUT_OFF = "The connection was lost before the answer ended. Regenerate it when the server is back.";

/** The advice for a refusal, and then the server's own words. */
export function explain(status, error) {
  const detail = error?.message ? `The server says: ${error.message}` : `The status is ${status}.`;
  return `${adviceFor(status, error)} ${detail}`;
}

function adviceFor(status, error) {
  if (error?.code === "context_length_exceeded") {
    return "This is too long for the model's context. Shorten the message, or start a new conversation.";
  }
  if (error?.message?.includes("cannot see")) {
    return "This model cannot see pictures. Remove them, also from earlier messages, or choose another model.";
  }
  if (status === 404) return "The server does not offer this model. Choose another one.";
  if (status === 413) return "This is more than the server takes at once. Send less text, or smaller pictures.";
  if (status === 429) return "The server is busy with other requests. Try again in a moment.";
  return "The server could not answer.";
}

export function showProblem(words) {
  byId("problem").textContent = words;
}
