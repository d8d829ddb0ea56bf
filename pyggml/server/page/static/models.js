// The choice of a model.

import { byId, element } from "./dom.js";
import { fetchModels } from "./server.js";

let models = [];

/** Asks the server what it offers now. */
export async function refreshModels(signal) {
  models = await fetchModels(signal);
  if (!models.length) throw new Error("This server has no model that can chat. Start it with pyggml serve MODEL.");
}

/** A conversation keeps its model when the server has it no longer, unless there is no other to choose between. */
export function showModels(conversation) {
  const names = models.map((model) => model.name);
  const isFree = !conversation.messages.length || names.length === 1;
  if (names.length && isFree && !names.includes(conversation.model)) {
    conversation.model = models.find((model) => model.is_loaded)?.name ?? names[0];
  }
  const options = names.map((name) => element("option", { value: name }, name));
  if (!names.includes(conversation.model)) {
    const label = conversation.model ? `${conversation.model} (not offered)` : "No model";
    options.push(element("option", { value: conversation.model }, label));
  }
  byId("model").replaceChildren(...options);
  byId("model").value = conversation.model;
}

export function needsLoading(name) {
  return models.some((model) => model.name === name && !model.is_loaded);
}
