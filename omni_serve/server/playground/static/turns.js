// The messages on the page.

import { byId, element, icon, unseen } from "./dom.js";

const MAX_TURNS = 200;
const MAX_AUDIO_SECONDS = 1800;
const SHOW_MS = 50;

/** Oldest first. */
export const turns = [];

export class Turn {
  text = "";
  /** What the thinker is to remember of it: a reply that was cut off is shorter than `text`. */
  remembered = null;
  recording = null;
  #timer = null;
  #words = element("p", "words");
  #tools = element("div", "tools");

  /** `id` is that of a question's item at the server, for as long as it is in the conversation. */
  constructor(role, { id, spoken = false, verbatim = false } = {}) {
    this.id = id;
    this.role = role;
    const speaker = speakerLabel(role, spoken, verbatim);
    this.#words.dir = "auto";
    this.item = element(
      "li",
      `turn ${role}`,
      unseen(speaker),
      spoken ? icon("mic") : "",
      this.#words,
    );
    this.item.setAttribute("aria-busy", "true");
    turns.push(this);
    byId("welcome").hidden = true;
    following(() => byId("turns").append(this.item), role === "user" || verbatim);
    if (turns.length > MAX_TURNS) turns[0].remove();
  }

  write(text) {
    this.text += text;
    // A layout for each token of a fast thinker would freeze the page, and its audio with it.
    this.#timer ??= setTimeout(() => this.#show(), SHOW_MS);
  }

  #show() {
    clearTimeout(this.#timer);
    following(() => this.#words.replaceChildren(this.text));
    this.#timer = null;
  }

  finish() {
    if (this.#timer) this.#show();
    this.item.removeAttribute("aria-busy");
  }

  remark(text) {
    following(() => this.#words.after(element("p", "remark", text)));
  }

  /** Marks a question that the thinker no longer has, and offers to `edit(text)` it. */
  leaveOut(edit) {
    if (this.remembered) this.#tools.append(tool("edit", "Edit", () => edit(this.text)));
    this.#tools.prepend(element("span", "note", "Left out of the conversation"));
    this.id = null;
    this.remembered = null;
    following(() => this.item.append(this.#tools));
  }

  /** Dims what follows the part that was heard. */
  cut(heard) {
    this.remembered &&= heard;
    const rest = this.text.slice(heard.length);
    if (!this.text.startsWith(heard) || !rest.trim()) return;
    this.#show();
    this.#words.replaceChildren(heard, unseen(" (not heard:) "), element("span", "unheard", rest));
  }

  offer(recording, replay) {
    this.recording = recording;
    this.#tools.append(
      tool("play", "Play", replay),
      tool("save", "Download", () => download(recording)),
      element("span", "note", `${recording.seconds.toFixed(1)} s`),
    );
    following(() => this.item.append(this.#tools));
    let seconds = recording.seconds;
    for (const turn of turns.toReversed()) {
      if (turn === this) continue;
      seconds += turn.recording?.seconds ?? 0;
      if (seconds > MAX_AUDIO_SECONDS) {
        turn.recording = null;
        turn.#tools.replaceChildren();
      }
    }
  }

  remove() {
    if (turns.includes(this)) turns.splice(turns.indexOf(this), 1);
    this.item.remove();
    byId("welcome").hidden = turns.length > 0;
  }
}

function speakerLabel(role, spoken, verbatim) {
  if (verbatim) return "Read aloud: ";
  if (spoken) return "You said: ";
  return role === "user" ? "You: " : "Reply: ";
}

function tool(name, label, action) {
  const button = element("button", "quiet", icon(name), label);
  button.addEventListener("click", action);
  return button;
}

function download(recording) {
  const link = element("a");
  link.href = URL.createObjectURL(recording.wav());
  link.download = "reply.wav";
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** Makes a change and keeps the end in view, unless the reader has scrolled away from it. */
export function following(change, always = false) {
  const view = byId("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (atEnd || always) view.scrollTop = view.scrollHeight;
}
