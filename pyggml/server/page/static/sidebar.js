// The list of conversations. On a narrow screen it opens in place of the chat.

import { byId, element, quietButton } from "./dom.js";
import { listConversations } from "./store.js";

export async function showConversations(currentId, { onOpen, onDelete }) {
  const rows = (await listConversations()).map(({ id, title }) => {
    const open = quietButton(title, () => onOpen(id), { ariaCurrent: String(id === currentId), title });
    const askToDelete = () => confirm(`Delete “${title}”? This cannot be undone.`) && onDelete(id);
    return element("li", {}, open, quietButton("×", askToDelete, { ariaLabel: `Delete ${title}` }));
  });
  byId("conversations").replaceChildren(...rows);
}

export function showSidebar(isShown) {
  byId("menu").ariaExpanded = String(isShown);
  if (isShown) byId("new").focus();
}
