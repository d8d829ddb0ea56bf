// Joins the parts of the page. The address's #fragment is the open conversation, so each tab has its own.

import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { byId } from "./dom.js";
import { exportConversation } from "./formats.js";
import { showStatus } from "./gauges.js";
import { refreshModels, showModels } from "./models.js";
import { showProblem } from "./problems.js";
import { showConversations, showSidebar } from "./sidebar.js";
import { deleteConversation, loadConversation, newConversation, onChangeInOtherTab, tellOtherTabs } from "./store.js";

const NEAR_THE_END = 60; // pixels

let chat = null;

const composer = new Composer(
  { text: sessionStorage.getItem("draft") ?? "" },
  {
    onSend: (question) => chat.ask(chat.conversation.messages.length, question, () => composer.clear(question)),
    onInput: (text) => sessionStorage.setItem("draft", text),
    onStop: () => chat.stop(),
  },
);

/** Shows the stored conversation with this id, or else a new one. */
async function open(id) {
  await chat?.stop();
  const stored = id ? await loadConversation(id).catch(showStorageProblem) : null;
  await chat?.stop(); // a message may have been sent meanwhile
  chat = new Chat(stored ?? newConversation(chat?.conversation), { onBusy: showBusy, onSaved: showPlace });
  showModels(chat.conversation);
  showPlace();
}

async function goTo(id) {
  showProblem("");
  showSidebar(false);
  await open(id);
  composer.focus();
}

async function remove(id) {
  if (id === chat.conversation.id) await open(null);
  await deleteConversation(id).catch(showStorageProblem);
  tellOtherTabs(id);
  showPlace();
  byId("new").focus(); // the button that had the focus is gone
}

/** Brings the address, the title and the list in line with the open conversation. */
function showPlace() {
  const { id, title, messages } = chat.conversation;
  history.replaceState(null, "", messages.length ? `#${id}` : location.pathname);
  document.title = title ? `${title} · pyggml` : "pyggml";
  showConversations(id, { onOpen: goTo, onDelete: remove }).catch(showStorageProblem);
}

function showBusy(isBusy) {
  document.body.classList.toggle("busy", isBusy);
  composer.showBusy(isBusy);
}

function showStorageProblem(error) {
  showProblem(`The browser does not let this page keep conversations (${error.name}).`);
}

async function followOtherTab(id) {
  const isOpen = id === chat.conversation.id;
  const isInUse = chat.isBusy || document.querySelector(".question .composer") !== null;
  if (isOpen && (!isInUse || !(await loadConversation(id)))) await open(id);
  else showPlace();
}

function connectSettings() {
  byId("model").onchange = () => chat.changeSettings({ model: byId("model").value });
  byId("open-settings").onclick = () => {
    byId("system").value = chat.conversation.system;
    byId("temperature").value = chat.conversation.temperature ?? "";
    byId("settings").showModal();
  };
  byId("system").onchange = () => chat.changeSettings({ system: byId("system").value });
  byId("temperature").onchange = ({ target }) => {
    if (target.validity.valid) chat.changeSettings({ temperature: target.value ? target.valueAsNumber : null });
  };
  byId("export").onclick = () => exportConversation(chat.conversation);
}

function connectColours() {
  const toggle = byId("colours");
  toggle.checked = localStorage.getItem("colours") === "true";
  byId("legend").hidden = !toggle.checked;
  toggle.onchange = () => {
    localStorage.setItem("colours", toggle.checked);
    byId("legend").hidden = !toggle.checked;
    chat.showTokens(toggle.checked);
  };
}

/** Keeps the end of a growing answer in view, unless the reader has scrolled up. */
function followTheEnd() {
  const scroller = byId("scroller");
  let follows = true;
  let lastTop = 0;
  scroller.onscroll = () => {
    const isAtTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
    if (isAtTheEnd || scroller.scrollTop < lastTop) follows = isAtTheEnd;
    lastTop = scroller.scrollTop;
  };
  const observer = new ResizeObserver(() => {
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  });
  observer.observe(byId("messages"));
  observer.observe(scroller);
}

connectSettings();
connectColours();
followTheEnd();
byId("new").onclick = () => goTo(null);
byId("menu").onclick = () => showSidebar(byId("menu").ariaExpanded === "false");
window.onhashchange = () => goTo(location.hash.slice(1));

showStatus("Looking for models…");
await refreshModels().catch((error) => showProblem(error.message)); // which may ask for the key
showStatus("");
await open(location.hash.slice(1));
onChangeInOtherTab(followOtherTab);
byId("composer").append(composer.element);
composer.focus();
