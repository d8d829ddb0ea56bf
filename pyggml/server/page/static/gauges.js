// The line under the composer: what the server is doing, and how full the context is.

import { byId } from "./dom.js";

export function showStatus(words) {
  if (byId("status").textContent !== words) byId("status").textContent = words;
  byId("progress").hidden = true;
}

export function showProgress({ n_done: nDone, n_prompt: nPrompt, is_waiting: isWaiting }) {
  if (isWaiting) return showStatus("Waiting for other answers to end…");
  showStatus(`Reading the prompt: ${fraction(nDone, nPrompt)}`);
  Object.assign(byId("progress"), { max: nPrompt, value: nDone, hidden: false });
}

/** As it was after this answer, if there is one. */
export function showContext(answer) {
  const gauge = byId("context");
  gauge.hidden = !answer;
  if (!answer) return;
  const nUsed = answer.nPrompt + answer.nTokens;
  gauge.querySelector("span").textContent = `Context: ${fraction(nUsed, answer.nContext)}`;
  gauge.querySelector("meter").value = nUsed / answer.nContext;
}

function fraction(part, whole) {
  return `${part.toLocaleString("en")} of ${whole.toLocaleString("en")} tokens`;
}
