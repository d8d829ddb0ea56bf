// What one message looks like.

import { Composer } from "./composer.js";
import { copyButton, element, picture, quietButton } from "./dom.js";
import { textOf } from "./formats.js";
import { MarkdownView } from "./markdown.js";
import { TokenView } from "./tokens.js";

const NOTES = {
  stopped: "Stopped.",
  failed: "This answer was cut off.",
  context: "The context is full, so the answer ends here. Start a new conversation.",
  max_tokens: "The answer reached the server's limit on its length.",
  unfinished: "This answer is unfinished: its tab was closed or reloaded, or is still writing it.",
};

export class QuestionView {
  element = element("article", { className: "question", ariaLabel: "You" });
  #question;
  #onEdit;

  constructor(question, onEdit) {
    this.#question = question;
    this.#onEdit = onEdit;
    this.#show();
  }

  #show() {
    const { text, pictures } = this.#question;
    this.element.replaceChildren(
      element("div", { className: "pictures" }, ...pictures.map(picture)),
      element("div", { className: "bubble", dir: "auto" }, text),
      quietButton("Edit", () => this.#edit(), { className: "quiet when-idle" }),
    );
  }

  #edit() {
    const onCancel = () => {
      this.#show();
      this.element.lastChild.focus();
    };
    const editor = new Composer(this.#question, { onSend: this.#onEdit, onCancel });
    this.element.replaceChildren(editor.element, element("small", {}, "Sending this replaces all that follows it."));
    editor.focus();
  }
}

export class AnswerView {
  #answer;
  #nShown = 0; // spans
  #isFinished = false;
  #thought;
  #text;
  #fold = element("details", { className: "thought", hidden: true }, element("summary"), element("div"));
  #body = element("div");
  #note = element("p", { className: "note" });
  #facts = element("small");
  element = element("article", { className: "answer", ariaLabel: "The model", ariaBusy: "true" });

  constructor(answer, showsTokens, onRegenerate) {
    this.#answer = answer;
    const copy = copyButton("Copy", () => textOf(answer));
    const regenerate = quietButton("Regenerate", onRegenerate, { className: "quiet regenerate when-idle" });
    const actions = element("div", { className: "actions" }, copy, regenerate, this.#facts);
    this.element.append(this.#fold, this.#body, this.#note, actions);
    this.showTokens(showsTokens);
  }

  showTokens(showsTokens) {
    const View = showsTokens ? TokenView : MarkdownView;
    this.#thought = new View();
    this.#text = new View();
    this.#fold.lastChild.replaceChildren(this.#thought.element);
    this.#body.replaceChildren(this.#text.element);
    this.#nShown = 0;
    this.update();
    if (this.#isFinished) this.finish();
  }

  /** Shows the spans that have come since the last call. */
  update() {
    const { spans } = this.#answer;
    const added = spans.slice(this.#nShown);
    this.#nShown = spans.length;
    const thoughts = added.filter((span) => span.is_thought);
    if (thoughts.length) this.#fold.hidden = false;
    this.#thought.append(thoughts);
    this.#text.append(added.filter((span) => !span.is_thought));
    this.#fold.firstChild.textContent = spans.at(-1)?.is_thought ? "Thinking…" : "Thought";
    this.#facts.textContent = factsOf(this.#answer);
  }

  finish() {
    this.#isFinished = true;
    this.#thought.finish();
    this.#text.finish();
    this.#fold.firstChild.textContent = "Thought";
    this.#note.textContent = NOTES[this.#answer.ending] ?? "";
    this.element.ariaBusy = "false";
  }
}

function factsOf({ model, nTokens, seconds }) {
  const facts = [model];
  if (nTokens) facts.push(nTokens === 1 ? "1 token" : `${nTokens.toLocaleString("en")} tokens`);
  // The time starts at the first token.
  if (nTokens > 1 && seconds > 0) facts.push(`${((nTokens - 1) / seconds).toFixed(1)} tokens/s`);
  return facts.join(" · ");
}
