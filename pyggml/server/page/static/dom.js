// Building elements. A string that is given here is always text, and never markup.

export function byId(id) {
  return document.getElementById(id);
}

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function quietButton(label, onclick, properties = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, label);
}

/** A picture that holds its own data. Any other address shows nothing. */
export function picture(url) {
  const image = element("img", { alt: "An attached picture" });
  if (String(url).startsWith("data:image/")) image.src = url;
  return image;
}

export function copyButton(label, getText) {
  const button = quietButton(label, () => {
    button.textContent = copy(getText()) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = label), 1500);
  });
  return button;
}

/** navigator.clipboard is missing where the page comes over plain HTTP from another machine. */
function copy(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}
