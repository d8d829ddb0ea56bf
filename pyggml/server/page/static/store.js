// Conversations in IndexedDB. Saving a growing answer writes only its new spans.
//
//   conversations   id                       { id, revision, title, updated, model, system, temperature }
//   messages        [id, message]            { role: "user", text, pictures } or { role: "assistant", model, ... }
//   spans           [id, message, first]     a list of an answer's spans, as the server sent them
//
// A change to these needs a new VERSION, with a migration in `open`.

export const VERSION = 1;

const STORES = ["conversations", "messages", "spans"];
const otherTabs = new BroadcastChannel("conversations");
let opening = null;

/** `system`, `temperature` and `model` are taken from `like`. */
export function newConversation(like = {}) {
  const { model = "", system = "", temperature = null } = like;
  return { id: newId(), revision: 0, title: "", updated: 0, model, system, temperature, messages: [] };
}

/** Without their messages, and the latest first. */
export async function listConversations() {
  const { conversations } = await begin("readonly");
  const heads = await resultOf(conversations.getAll());
  return heads.sort((one, other) => other.updated - one.updated);
}

export async function loadConversation(id) {
  const stores = await begin("readonly");
  const head = await resultOf(stores.conversations.get(id));
  if (!head) return null;
  const messages = await resultOf(stores.messages.getAll(startingAt([id], 0)));
  for (const [index, message] of messages.entries()) {
    if (message.role !== "assistant") continue;
    const lists = await resultOf(stores.spans.getAll(startingAt([id, index], 0)));
    message.spans = lists.flat();
  }
  return { ...head, messages };
}

/**
 * Writes the messages from `firstMessage` on, and of that one only the spans from `firstSpan` on.
 * If another tab has changed the conversation meanwhile, this tab's goes on under a new id, so both are kept.
 */
export async function saveConversation(conversation, firstMessage, firstSpan = 0) {
  const stores = await begin("readwrite");
  const stored = await resultOf(stores.conversations.get(conversation.id));
  if (!stored && conversation.revision > 0) return; // it was deleted
  const hasDiverged = stored && stored.revision !== conversation.revision;
  if (hasDiverged) conversation.id = newId();
  if (hasDiverged || !stored) {
    firstMessage = 0;
    firstSpan = 0;
  }

  conversation.revision += 1;
  const { messages, ...head } = conversation;
  stores.conversations.put(head);
  stores.messages.delete(startingAt([head.id], firstMessage));
  stores.spans.delete(IDBKeyRange.bound([head.id, firstMessage, firstSpan], [head.id, Infinity]));
  for (let index = firstMessage; index < messages.length; index++) {
    const { spans = [], ...message } = messages[index];
    const first = index === firstMessage ? firstSpan : 0;
    stores.messages.put(message, [head.id, index]);
    if (spans.length > first) stores.spans.put(spans.slice(first), [head.id, index, first]);
  }
  await stores.committed.catch((error) => {
    // What was not written must not be taken for saved: the next save writes it all, under a new id.
    conversation.revision = stored ? -1 : 0;
    throw error;
  });
}

export async function deleteConversation(id) {
  const stores = await begin("readwrite");
  stores.conversations.delete(id);
  stores.messages.delete(startingAt([id], 0));
  stores.spans.delete(startingAt([id], 0));
  await stores.committed;
}

export function tellOtherTabs(id) {
  otherTabs.postMessage(id);
}

export function onChangeInOtherTab(listener) {
  otherTabs.onmessage = (event) => listener(event.data);
}

/** crypto.randomUUID is missing over plain HTTP. */
function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

function startingAt(prefix, first) {
  return IDBKeyRange.bound([...prefix, first], [...prefix, Infinity]);
}

/** The stores of one transaction, and a promise of its end. */
async function begin(mode) {
  opening ??= open();
  const transaction = (await opening).transaction(STORES, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  return { ...Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])), committed };
}

function open() {
  const request = indexedDB.open("pyggml", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("messages");
    request.result.createObjectStore("spans");
  };
  return resultOf(request);
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
