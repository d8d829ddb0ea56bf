// One conversation on the screen, and the answer that is being written in it.

import { byId } from "./dom.js";
import { requestBody } from "./formats.js";
import { showContext, showProgress, showStatus } from "./gauges.js";
import { AnswerView, QuestionView } from "./messages.js";
import { needsLoading, refreshModels, showModels } from "./models.js";
import { showProblem } from "./problems.js";
import { fetchAnswer } from "./server.js";
import { saveConversation, tellOtherTabs } from "./store.js";

const MAX_TITLE = 60; // characters

export class Chat {
  #views = []; // one for each message
  #running = null; // the AbortController of the answer
  #asking = Promise.resolve();
  #listeners;

  constructor(conversation, { onBusy, onSaved }) {
    this.conversation = conversation;
    this.#listeners = { onBusy, onSaved };
    this.#showFrom(0);
    for (const view of this.#answerViews()) view.finish();
  }

  get isBusy() {
    return this.#running !== null;
  }

  /**
   * Has the model answer `question`, which takes the place of the messages from `index` on.
   * Nothing changes until the server has accepted it, so a refusal loses nothing.
   */
  ask(index, question, onAccepted) {
    if (!this.isBusy) this.#asking = this.#ask(index, question, onAccepted);
  }

  /** Resolves when what has come of the answer is saved. */
  stop() {
    this.#running?.abort();
    return this.#asking;
  }

  showTokens(showsTokens) {
    for (const view of this.#answerViews()) view.showTokens(showsTokens);
  }

  /** A conversation is stored from its first message on. */
  async changeSettings(settings) {
    Object.assign(this.conversation, settings);
    if (this.conversation.messages.length) await this.#saveAndTell(this.conversation.messages.length);
  }

  async #ask(index, question, onAccepted) {
    const { conversation } = this;
    const controller = new AbortController();
    this.#setRunning(controller);
    showProblem("");
    let answer = null;
    try {
      await this.#checkModel(controller.signal);
      const body = requestBody(conversation, [...conversation.messages.slice(0, index), question]);
      for await (const events of fetchAnswer(body, controller.signal)) {
        const start = events.find((event) => event.type === "start");
        if (start) {
          answer = newAnswer(body.model, start);
          await this.#replaceFrom(index, question, answer);
          onAccepted?.();
        }
        if (answer) await this.#extend(answer, events);
      }
    } catch (error) {
      const wasStopped = controller.signal.aborted;
      if (!wasStopped) showProblem(error.message);
      if (answer?.ending === "unfinished") answer.ending = wasStopped ? "stopped" : "failed";
    }
    if (answer) {
      this.#views.at(-1).finish();
      await this.#saveAndTell(index + 1, answer.spans.length);
    }
    showStatus("");
    this.#setRunning(null);
  }

  /** The server may have been started again, or have unloaded the model. */
  async #checkModel(signal) {
    await refreshModels(signal);
    showModels(this.conversation);
    const { model } = this.conversation;
    showStatus(needsLoading(model) ? `Loading ${model}, which may take a while…` : "Sending…");
  }

  async #replaceFrom(index, question, answer) {
    const { conversation } = this;
    conversation.messages.splice(index, Infinity, question, answer);
    conversation.title = titleOf(conversation.messages[0]);
    conversation.updated = Date.now();
    this.#showFrom(index);
    showStatus("Reading the prompt…");
    await this.#saveAndTell(index);
  }

  async #extend(answer, events) {
    const nSaved = answer.spans.length;
    for (const event of events) {
      if (event.type === "progress" && event.n_prompt) showProgress(event);
      if (event.type === "spans") {
        answer.spans.push(...event.spans);
        showStatus("Answering…");
      }
      if (event.type === "end") answer.ending = event.cut_off ?? "whole";
      answer.nTokens = event.n_tokens ?? answer.nTokens;
      answer.seconds = event.seconds ?? answer.seconds;
    }
    if (answer.spans.length > nSaved) await this.#save(this.conversation.messages.length - 1, nSaved);
    this.#views.at(-1).update();
    showContext(answer);
  }

  #showFrom(first) {
    const { messages } = this.conversation;
    for (const view of this.#views.splice(first)) view.element.remove();
    if (first === 0) byId("messages").replaceChildren();
    for (let index = first; index < messages.length; index++) {
      const view = this.#viewOf(index);
      this.#views.push(view);
      byId("messages").append(view.element);
    }
    showContext(messages.at(-1));
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }

  #viewOf(index) {
    const { messages } = this.conversation;
    if (messages[index].role === "user") return new QuestionView(messages[index], (edited) => this.ask(index, edited));
    return new AnswerView(messages[index], byId("colours").checked, () => this.ask(index - 1, messages[index - 1]));
  }

  #answerViews() {
    return this.#views.filter((view) => view instanceof AnswerView);
  }

  #setRunning(controller) {
    this.#running = controller;
    this.#listeners.onBusy(this.isBusy);
  }

  async #saveAndTell(firstMessage, firstSpan) {
    await this.#save(firstMessage, firstSpan);
    tellOtherTabs(this.conversation.id);
    this.#listeners.onSaved();
  }

  async #save(firstMessage, firstSpan) {
    try {
      await saveConversation(this.conversation, firstMessage, firstSpan);
    } catch (error) {
      showProblem(`The browser could not store this conversation (${error.name}). Export it from Settings to keep it.`);
    }
  }
}

/** Its `ending` is "whole", or one of those that messages.js has a note for. */
function newAnswer(model, { n_prompt: nPrompt, n_context: nContext }) {
  return { role: "assistant", model, spans: [], ending: "unfinished", nPrompt, nContext, nTokens: 0, seconds: 0 };
}

function titleOf(question) {
  const characters = [...question.text.trim().slice(0, 2 * MAX_TITLE).replace(/\s+/g, " ")];
  return characters.slice(0, MAX_TITLE).join("") || "A picture";
}
