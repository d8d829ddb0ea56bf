// The box in which a message is written or edited.

import { byId, element, picture, quietButton } from "./dom.js";
import { showProblem } from "./problems.js";

const MAX_PICTURE_MIB = 32; // as on the server
const IME_KEY_CODE = 229; // Safari ends a composition before the Enter that confirms it

export class Composer {
  element = byId("composer-template").content.firstElementChild.cloneNode(true);
  #field = this.#part("textarea");
  #pictures = []; // data: URLs
  #reading = Promise.resolve(); // of the files that are being attached

  /** `onSend` gets a user's message. It stays in the box until `clear`. */
  constructor({ text = "", pictures = [] }, { onSend, onInput, onStop, onCancel }) {
    this.#field.value = text;
    this.#showPictures(pictures);
    this.#field.oninput = () => onInput?.(this.#field.value);
    this.#field.onkeydown = (event) => this.#press(event);
    this.#part(".stop").onclick = onStop;
    this.#part(".cancel").onclick = onCancel;
    this.#part(".cancel").hidden = !onCancel;
    this.element.onsubmit = async (event) => {
      event.preventDefault();
      await this.#reading;
      const message = { role: "user", text: this.#field.value, pictures: this.#pictures };
      if (message.text.trim() || message.pictures.length) onSend(message);
    };
    this.#acceptPictures();
  }

  focus() {
    this.#field.focus();
  }

  /** Takes out a message that was sent. What has been typed or attached since then stays. */
  clear(sent) {
    if (this.#field.value.startsWith(sent.text)) this.#field.value = this.#field.value.slice(sent.text.length);
    this.#showPictures(this.#pictures.filter((url) => !sent.pictures.includes(url)));
    this.#field.oninput();
  }

  showBusy(isBusy) {
    const hadFocus = document.activeElement.matches("body, .send, .stop");
    this.#part(".send").hidden = isBusy;
    this.#part(".stop").hidden = !isBusy;
    if (hadFocus && !isTouchScreen()) this.focus();
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #press(event) {
    if (event.isComposing || event.keyCode === IME_KEY_CODE) return;
    if (event.key === "Escape") this.element.querySelector(":is(.stop, .cancel):not([hidden])")?.click();
    // A phone's keyboard has no other way to start a line.
    if (event.key !== "Enter" || event.shiftKey || isTouchScreen()) return;
    event.preventDefault();
    this.element.requestSubmit();
  }

  #acceptPictures() {
    const chooser = this.#part("input");
    this.#part(".attach").onclick = () => chooser.click();
    chooser.onchange = () => {
      this.#attach(chooser.files);
      chooser.value = "";
    };
    this.#field.onpaste = ({ clipboardData }) => {
      // Cells from a spreadsheet come as text, and also as a picture of it.
      if (!clipboardData.types.includes("text/plain")) this.#attach(clipboardData.files);
    };
    this.element.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    this.element.ondrop = (event) => {
      if (event.dataTransfer.files.length) event.preventDefault();
      this.#attach(event.dataTransfer.files);
    };
  }

  #attach(files) {
    for (const file of files) {
      this.#reading = this.#reading
        .then(() => readPicture(file))
        .then((url) => this.#showPictures([...this.#pictures, url]))
        .catch((error) => showProblem(error.message));
    }
  }

  #showPictures(pictures) {
    this.#pictures = pictures;
    const frames = pictures.map((url, index) => {
      const remove = () => {
        this.#showPictures(pictures.toSpliced(index, 1));
        this.focus();
      };
      return element("span", {}, picture(url), quietButton("×", remove, { ariaLabel: "Remove the picture" }));
    });
    this.#part(".pictures").replaceChildren(...frames);
  }
}

function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

function readPicture(file) {
  if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not a picture. Only pictures can be attached.`);
  if (file.size > MAX_PICTURE_MIB << 20) throw new Error(`${file.name} is over ${MAX_PICTURE_MIB} MiB. Scale it down.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}
