// The dialog that records or uploads a voice, and stores it on the server.

import { byId, setText } from "./dom.js";
import { microphoneProblem, openMicrophone } from "./microphone.js";
import { Recording } from "./pcm.js";
import { askFirst } from "./question.js";
import { request, upload } from "./server.js";

const MAX_SECONDS = 30;

const dialog = byId("voice-dialog");
const form = byId("voice-form");
const record = byId("record");
const save = byId("voice-save");
const cancel = byId("voice-cancel");
const nameField = byId("voice-name");
const file = form.elements.audio_sample;
/** What the microphone gave, unless a file was chosen after that. */
let recording = null;
/** Null, or an object that has `close` once the browser has granted it. */
let microphone = null;
/** The controller that breaks off the save in progress, if there is one. */
let saving = null;
/** Whether the server has been told to store the voice. From then on it is too late to cancel. */
let confirming = false;
let stored = () => {};

/** Calls `onStored(name)` if a voice comes of it. */
export function askForVoice(onStored) {
  stored = onStored;
  problem("");
  refresh();
  dialog.showModal();
}

const problem = (message) => setText(byId("voice-problem"), message);

function refresh() {
  record.setAttribute("aria-pressed", String(Boolean(microphone?.close)));
  setText(byId("recorded"), recording ? `${recording.seconds.toFixed(1)} s recorded` : "");
  byId("voice-progress").hidden = !saving;
  byId("voice-fields").disabled = Boolean(saving);
  save.setAttribute("aria-disabled", String(Boolean(saving)));
  cancel.setAttribute("aria-disabled", String(confirming));
}

/** Without a `fraction`, the bar shows only that work goes on. */
function showProgress(step, fraction) {
  const bar = byId("voice-bar");
  if (fraction === undefined) bar.removeAttribute("value");
  else bar.value = fraction;
  setText(byId("voice-step"), step);
}

async function start() {
  const mine = {};
  const taken = new Recording();
  microphone = mine;
  problem("");
  try {
    const close = await openMicrophone(({ pcm }) => {
      recording = taken;
      recording.add(new Uint8Array(pcm));
      file.value = "";
      if (taken.seconds >= MAX_SECONDS) stop();
      refresh();
    }, stop);
    // The dialog was closed while the browser asked for permission.
    if (microphone !== mine) return close();
    mine.close = close;
  } catch (error) {
    if (microphone === mine) microphone = null;
    problem(error.message);
  }
  refresh();
}

function stop() {
  microphone?.close?.();
  microphone = null;
  refresh();
}

/** The form as the server takes it. Throws if something is missing. */
function filledForm() {
  const body = new FormData(form);
  body.set("name", nameField.value.trim());
  if (!body.get("name")) throw new Error("Give the voice a name.");
  if (recording) body.set("audio_sample", recording.wav(), "recording.wav");
  else if (!file.files.length) throw new Error("Record the voice, or choose a file.");
  // The server only holds a draft, so Cancel is safe however much of the upload has arrived.
  body.set("draft", "true");
  return body;
}

/** Resolves to the draft's id, or to null if the user keeps a stored voice of the same name. */
async function uploadDraft(body, signal) {
  const onProgress = (fraction) => {
    if (fraction < 1) showProgress("Uploading", fraction);
    else showProgress("Checking the recording");
  };
  onProgress(0);
  try {
    const { draft } = await upload("v1/audio/voices", body, { signal, onProgress });
    return draft;
  } catch (error) {
    // Only the server knows every stored name, and which spellings count as the same.
    if (error.status !== 409) throw error;
  }
  const agreed = await askFirst({
    title: "Replace the stored voice?",
    consequence: `The server already has a voice named “${body.get("name")}”. Replacing it deletes that voice for everyone, and cannot be undone.`,
    action: "Replace",
  });
  if (!agreed) return null;
  body.set("overwrite", "true");
  return uploadDraft(body, signal);
}

/** Resolves to whether the voice was stored. */
async function store(body) {
  saving = new AbortController();
  save.focus(); // The fields are about to be disabled, which would drop the keyboard's focus.
  refresh();
  try {
    const draft = await uploadDraft(body, saving.signal);
    // A dialog says that it has closed only a moment after it has.
    if (!draft || !dialog.open) return false;
    confirming = true;
    showProgress("Storing");
    refresh();
    await request("POST", `playground/drafts/${draft}`);
    return true;
  } finally {
    saving = null;
    confirming = false;
    refresh();
  }
}

/** Leaves nothing of this voice for the next one, least of all the speaker's consent. */
function discard() {
  saving?.abort();
  form.reset();
  recording = null;
  stop();
}

record.addEventListener("click", () => {
  if (microphone) stop();
  else if (microphoneProblem()) problem(microphoneProblem());
  else start();
});
file.addEventListener("change", () => {
  recording = null;
  stop();
});
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (saving) return;
  stop();
  problem("");
  try {
    const body = filledForm();
    if (await store(body)) {
      dialog.close();
      stored(body.get("name"));
    } else {
      nameField.focus();
    }
  } catch (error) {
    if (error.name !== "AbortError") problem(error.message);
  }
});
cancel.addEventListener("click", () => {
  if (!confirming) dialog.close();
});
dialog.addEventListener("close", () => {
  // Escape closes any dialog, and would make the user think that the voice was not stored.
  if (confirming) dialog.showModal();
  else discard();
});
