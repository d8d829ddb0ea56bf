// Text that is shown as Markdown while it grows. What the server has not rendered is shown as it is.

import { copyButton, element } from "./dom.js";
import { fetchMarkdown } from "./server.js";

const PAUSE_MS = 120; // between two requests
const SHORT_BLOCK = 2000; // characters
const GROWTH = 1.1; // a longer block is rendered again when it has grown so much, which keeps the work linear

// The only way from a string to markup that the page's policy allows. It is for the server's HTML alone.
const rules = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("markdown", rules) ?? rules;

export class MarkdownView {
  #settled = element("div");
  #open = element("div"); // the last block, which more text may change
  #plain = element("div", { className: "plain" });
  #settledText = "";
  #openText = "";
  #plainText = "";
  #isWhole = false;
  #isRendering = false;
  element = element("div", { className: "markdown", dir: "auto" }, this.#settled, this.#open, this.#plain);

  append(spans) {
    const text = spans.map((span) => span.text).join("");
    this.#plainText += text;
    this.#plain.append(text);
    this.#keepUp();
  }

  /** The whole text is rendered once more, since a link's address may be defined far from it. */
  finish() {
    this.#isWhole = true;
    this.#keepUp();
  }

  async #keepUp() {
    if (this.#isRendering) return;
    this.#isRendering = true;
    try {
      await null; // a stored text is appended and finished at once
      while (!this.#isWhole && this.#isDue()) {
        await this.#renderMore();
        await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
      }
      if (this.#isWhole) await this.#renderWhole();
      this.#isRendering = false;
    } catch {
      // Without the server the rest stays plain text, and is not tried again.
    }
  }

  #isDue() {
    const length = this.#openText.length + this.#plainText.length;
    return this.#plainText !== "" && (length < SHORT_BLOCK || length > this.#openText.length * GROWTH);
  }

  async #renderMore() {
    const added = this.#plainText;
    const text = this.#openText + added;
    const rendered = await fetchMarkdown(text, false);
    this.#settledText += text.slice(0, text.length - rendered.open_text.length);
    this.#openText = rendered.open_text;
    this.#plainText = this.#plainText.slice(added.length);
    this.#settled.append(nodesOf(rendered.settled_html));
    this.#open.replaceChildren(nodesOf(rendered.open_html));
    this.#plain.textContent = this.#plainText;
  }

  async #renderWhole() {
    const text = this.#settledText + this.#openText + this.#plainText;
    if (!text) return;
    const rendered = await fetchMarkdown(text, true);
    this.element.replaceChildren(nodesOf(rendered.settled_html));
  }
}

function nodesOf(html) {
  const { content } = element("template", { innerHTML: policy.createHTML(html) });
  for (const block of content.querySelectorAll("pre")) {
    const frame = element("div", { className: "code" }, copyButton("Copy code", () => block.textContent));
    block.replaceWith(frame);
    frame.append(block);
  }
  return content;
}
