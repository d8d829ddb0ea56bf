// Text that is shown token by token, each marked by its probability, with the runners-up on a click.

import { byId, element } from "./dom.js";

// The least probability of each class. Each has a colour and a kind of underline.
const BANDS = { sure: 0.8, likely: 0.4, unsure: 0.1, unlikely: 0 };
const VISIBLE = { " ": "␣", "\n": "↵", "\t": "⇥" };
const GAP = 8; // pixels between the list and the token or the window's edge

const percent = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 });

export class TokenView {
  #spans = [];
  #elements = []; // one for each span
  #line = null; // Each is a block of its own, so that a new token has the browser lay out only the last.
  #current = 0; // the index of the one token that Tab stops at
  element = element("div", {
    className: "tokens",
    dir: "auto",
    onclick: (event) => this.#choose(this.#elements.indexOf(event.target), true),
    onkeydown: (event) => this.#press(event),
  });

  append(spans) {
    for (const span of spans) {
      const probability = span.tokens.reduce((product, token) => product * token.probability, 1);
      const className = Object.keys(BANDS).find((name) => probability >= BANDS[name]);
      const tabIndex = this.#spans.length ? -1 : 0;
      const token = element("span", { className, tabIndex, title: inPercent(probability), role: "button" }, span.text);
      this.#spans.push(span);
      this.#elements.push(token);
      this.#line ??= this.element.appendChild(element("div"));
      this.#line.append(token);
      if (span.text.endsWith("\n")) this.#line = null;
    }
  }

  /** Unlike Markdown, tokens look the same when the text is whole. */
  finish() {}

  #press(event) {
    const next = {
      ArrowLeft: this.#current - 1,
      ArrowRight: this.#current + 1,
      Home: 0,
      End: this.#spans.length - 1,
      Enter: this.#current,
      " ": this.#current,
    }[event.key];
    if (next === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    this.#choose(next, next === this.#current || byId("runners-up").matches(":popover-open"));
  }

  #choose(index, showsRunnersUp) {
    const token = this.#elements[index];
    if (!token) return;
    this.#elements[this.#current].tabIndex = -1;
    this.#current = index;
    token.tabIndex = 0;
    token.focus();
    if (showsRunnersUp) showRunnersUp(this.#spans[index], token.getBoundingClientRect());
  }
}

function showRunnersUp(span, place) {
  const list = byId("runners-up");
  list.replaceChildren(...span.tokens.map(tableOf));
  if (span.tokens.length > 1) list.prepend(element("p", {}, `“${span.text}” took ${span.tokens.length} tokens.`));
  if (!list.matches(":popover-open")) list.showPopover();
  const fitsBelow = place.bottom + list.offsetHeight + 2 * GAP < innerHeight;
  const top = fitsBelow ? place.bottom + GAP : place.top - list.offsetHeight - GAP;
  const left = Math.min(place.left, innerWidth - list.offsetWidth - GAP);
  list.style.top = `${Math.max(top, GAP)}px`;
  list.style.left = `${Math.max(left, GAP)}px`;
}

function tableOf(chosen) {
  const candidates = [chosen, ...chosen.others].sort((one, other) => other.probability - one.probability);
  const rows = candidates.map((candidate) =>
    element(
      "tr",
      { className: candidate === chosen ? "chosen" : "" },
      element("td", {}, candidate.text.replace(/[ \n\t]/g, (space) => VISIBLE[space])),
      element("td", {}, element("progress", { value: candidate.probability, ariaHidden: "true" })),
      element("td", {}, inPercent(candidate.probability)),
    ),
  );
  return element("table", {}, ...rows);
}

function inPercent(probability) {
  return probability < 0.0001 ? "< 0.01%" : percent.format(probability);
}
