// A conversation in OpenAI's form, for the server and for a file.

import { element } from "./dom.js";

const EXPORT_VERSION = 1;

export function textOf(answer, { isThought = false } = {}) {
  const spans = answer.spans.filter((span) => span.is_thought === isThought);
  return spans.map((span) => span.text).join("");
}

export function requestBody({ model, system, temperature }, messages) {
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  return { model, temperature, messages: [...opening, ...messages.map(openaiMessage)] };
}

export function exportConversation(conversation) {
  const { title, messages } = conversation;
  const content = { version: EXPORT_VERSION, title, ...requestBody(conversation, messages) };
  const file = new Blob([JSON.stringify(content, null, 2)], { type: "application/json" });
  const link = element("a", { href: URL.createObjectURL(file), download: `${title || "conversation"}.json` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function openaiMessage(message) {
  if (message.role === "assistant") {
    const thought = textOf(message, { isThought: true });
    return { role: "assistant", content: textOf(message), reasoning_content: thought || undefined };
  }
  if (!message.pictures.length) return { role: "user", content: message.text };
  const pictures = message.pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...pictures, { type: "text", text: message.text }] };
}
