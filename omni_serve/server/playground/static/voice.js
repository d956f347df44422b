// The dialog that records or uploads a voice, and stores it on the server.

import { byId, setText } from "./dom.js";
import { microphoneProblem, openMicrophone } from "./microphone.js";
import { Recording } from "./pcm.js";
import { request } from "./server.js";

const MAX_SECONDS = 30;

const dialog = byId("voice-dialog");
const form = byId("voice-form");
const record = byId("record");
const save = byId("voice-save");
const file = form.elements.audio_sample;
/** What the microphone gave, unless a file was chosen after that. */
let recording = null;
/** Null, or an object that has `close` once the browser has granted it. */
let microphone = null;
let saving = false;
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
  save.setAttribute("aria-disabled", String(saving));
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

/** Resolves to whether the user agrees. Escape keeps the stored voice. */
function askToReplace(name) {
  const question = byId("replace-dialog");
  setText(
    byId("replace-help"),
    `The server already has a voice named “${name}”. Replacing it deletes that voice for everyone, and cannot be undone.`,
  );
  question.returnValue = "";
  question.showModal();
  return new Promise((resolve) => {
    question.onclose = () => resolve(question.returnValue === "replace");
  });
}

async function upload() {
  const body = new FormData(form);
  if (recording) body.set("audio_sample", recording.wav(), "recording.wav");
  else if (!file.files.length) throw new Error("Record the voice, or choose a file.");
  let response;
  try {
    response = await request("v1/audio/voices", { body });
  } catch (error) {
    // Only the server knows every stored name, and which spellings count as the same.
    if (error.status !== 409) throw error;
    if (!(await askToReplace(body.get("name")))) return byId("voice-name").focus();
    body.set("overwrite", "true");
    response = await request("v1/audio/voices", { body });
  }
  const { name } = await response.json();
  form.reset();
  recording = null;
  dialog.close();
  stored(name);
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
  saving = true;
  stop();
  await upload().catch((error) => problem(error.message));
  saving = false;
  refresh();
});
byId("voice-cancel").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", stop);
