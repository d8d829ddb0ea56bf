// The API key. It is forgotten when the tab closes, since another program may have this address later.

import { byId } from "./dom.js";

let asking = null;

export function keyHeaders() {
  const key = sessionStorage.getItem("key");
  if (!key) return {};
  const bytes = new TextEncoder().encode(key); // a header holds bytes
  return { authorization: `Bearer ${String.fromCharCode(...bytes)}` };
}

/** Resolves to whether the user gave one. Requests that are refused together share one dialog. */
export function askForKey() {
  asking ??= ask().finally(() => (asking = null));
  return asking;
}

async function ask() {
  const dialog = byId("key-dialog");
  const hadKey = sessionStorage.getItem("key") !== null;
  byId("key-reason").textContent = hadKey
    ? "The server refused that key. Enter the one that it was started with."
    : "Enter the key that the server was started with. This tab keeps it until you close it.";
  byId("key").value = "";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (!dialog.returnValue) return false;
  sessionStorage.setItem("key", byId("key").value.trim());
  return true;
}
