// The dialog that records or uploads a voice, and stores it on the server.

import { byId, setText } from "./dom.js";
import { obstacle, openMicrophone } from "./microphone.js";
import { Recording } from "./pcm.js";
import { request } from "./server.js";

const MAX_SECONDS = 30;

const [dialog, form, record, save] = ["voice-dialog", "voice-form", "record", "voice-save"].map(byId);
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
  const [mine, taken] = [(microphone = {}), new Recording()];
  problem("");
  try {
    const close = await openMicrophone(({ pcm }) => {
      (recording = taken).add(new Uint8Array(pcm));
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

async function upload() {
  const body = new FormData(form);
  if (recording) body.set("audio_sample", recording.wav(), "recording.wav");
  else if (!file.files.length) throw new Error("Record the voice, or choose a file.");
  const { name } = await (await request("v1/audio/voices", { body })).json();
  form.reset();
  recording = null;
  dialog.close();
  stored(name);
}

record.addEventListener("click", () => {
  if (microphone) stop();
  else if (obstacle()) problem(obstacle());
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
