// The dialog that asks before something is done that cannot be undone.

import { byId, setText } from "./dom.js";

const dialog = byId("question");
const agree = byId("question-agree");

/** Resolves to whether the user presses the button named `action`. Escape and Enter decline. */
export function askFirst({ title, consequence, action }) {
  setText(byId("question-title"), title);
  setText(byId("question-help"), consequence);
  setText(agree, action);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === agree.value);
  });
}

// The second click of a double click that opened the dialog may land on this button.
agree.addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault();
});
