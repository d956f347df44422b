// The list of voices: which one is chosen, and deleting one that is stored.

import { byId, element } from "./dom.js";
import { askFirst } from "./question.js";
import { request } from "./server.js";
import { StoredValue } from "./storage.js";

const select = byId("voice");
const deleteButton = byId("delete-voice");
const languageNames = new Intl.DisplayNames("en", { type: "language" });

export class VoiceList {
  #names = [];
  #deletable = [];
  #languages = new Map();
  /** The user's last choice. It is kept while the server lacks that voice, which may come back. */
  #preferred = new StoredValue("localStorage", "voice");
  #page;

  /** `page` has `changed()` and `problem(text)`. */
  constructor(page) {
    this.#page = page;
    select.addEventListener("change", () => {
      this.#preferred.value = select.value;
      this.#chosenChanged();
    });
    deleteButton.addEventListener("click", () => this.#delete(select.value));
  }

  /** Undefined if there is no voice to choose. */
  get chosen() {
    return select.value || undefined;
  }

  /** `languages` maps a name to the code of its language, where that is known. */
  show(names, deletable, languages) {
    this.#names = names;
    this.#deletable = deletable;
    this.#languages = languages;
    this.#draw();
  }

  /** Chooses a voice that has just been stored, ahead of the poll that will list it. */
  add(name) {
    if (!this.#names.includes(name)) this.#names = [...this.#names, name];
    this.#deletable = [...this.#deletable, name];
    this.#preferred.value = name;
    this.#draw();
  }

  #draw() {
    const groups = new Map();
    for (const name of this.#names) {
      const language = languageName(this.#languages.get(name));
      if (!groups.has(language)) groups.set(language, optionGroup(language));
      groups.get(language).append(new Option(name, name));
    }
    select.replaceChildren(...groups.values());
    if (groups.size === 1) select.replaceChildren(...select.options);
    const preferred = this.#preferred.value;
    select.value = this.#names.includes(preferred) ? preferred : this.#names[0];
    byId("voice-choice").hidden = !this.#names.length;
    this.#chosenChanged();
  }

  #chosenChanged() {
    deleteButton.hidden = !this.#deletable.includes(select.value);
    this.#page.changed();
  }

  async #delete(name) {
    const agreed = await askFirst({
      title: "Delete the stored voice?",
      consequence: `This deletes “${name}” from the server for everyone, and cannot be undone.`,
      action: "Delete",
    });
    if (!agreed) return;
    try {
      await request("DELETE", `v1/audio/voices/${encodeURIComponent(name)}`);
    } catch (error) {
      this.#page.problem(error.message);
      return;
    }
    this.#names = this.#names.filter((other) => other !== name);
    this.#draw();
    byId("announcer").textContent = `Deleted the voice ${name}.`;
    // The button that had the focus may be gone.
    if (this.chosen) select.focus();
    else byId("text").focus();
  }
}

function optionGroup(label) {
  const group = element("optgroup");
  group.label = label;
  return group;
}

function languageName(code) {
  if (!code) return "Other voices";
  try {
    return languageNames.of(code.replaceAll("_", "-"));
  } catch {
    return code; // An engine's own code need not be a language tag.
  }
}
