// The controls: what each does, and which of them the pipeline and the browser allow.

import { Conversation } from "./conversation.js";
import { byId, element, setText, styled } from "./dom.js";
import { microphoneProblem, openMicrophone } from "./microphone.js";
import { Replies } from "./replies.js";
import { StoredValue } from "./storage.js";
import { clearTimeline } from "./timeline.js";
import { following, turns } from "./turns.js";
import { askForVoice } from "./voice_dialog.js";
import { VoiceList } from "./voice_list.js";
import { wake, watch } from "./watch.js";

/** The page holds a reply's audio in memory, and this is about ten minutes of it. */
const MAX_CHARACTERS = 10_000;
/** An empty message so soon after another is the second half of a double click. */
const DOUBLE_CLICK_MS = 1000;
const STOPPING = "The server is stopping, and takes no new work.";
const EXAMPLES = {
  chat: ["Why is the sky blue?", "Tell me a very short story.", "How do I make tea?"],
  read: ["Dr. Lee paid $42.50 on March 3rd.", "The quick brown fox jumps over the lazy dog."],
};

const form = byId("composer");
const text = byId("text");
const [chatMode, readMode] = form.elements.mode;
const preferredMode = new StoredValue("localStorage", "mode");
let pipeline = null;
let online = false;
/** Whether the server is stopping. It then serves only the sockets that are open. */
let draining = false;
let sentAt = -Infinity;
/** The reason why the server refuses this page, if it does. */
let refusal = "";
/** Null, or an object that has `close` once the browser has granted it. */
let microphone = null;

const replies = new Replies(() => {
  refresh();
  wake();
});
const conversation = new Conversation(replies, {
  changed: refresh,
  problem,
  edit,
  unreachable() {
    stopTalking();
    problem(
      "Cannot open the socket to /v1/realtime. Check that the server runs and that any proxy passes WebSockets and the Host header, then try again.",
    );
  },
});

const voices = new VoiceList({
  problem,
  changed() {
    conversation.voice = voices.chosen;
    if (whyNoVoice()) stopTalking();
  },
});

/** Puts a message back in the box. Unless the user `asked` for that, it replaces no other text. */
function edit(message, asked) {
  if (!asked && text.value) return;
  text.value = message;
  if (asked) text.focus();
  refresh();
}

/** Shows a message with its commands as code, so that no line breaks inside one. */
function showAdvice(target, message) {
  const parts = message.split(
    /(--config \w+|--verbatim|--voices-dir DIR|--api-key|--cors-origin|ssh -L)/,
  );
  target.replaceChildren(...parts.map((part, at) => (at % 2 ? element("code", "", part) : part)));
}

function problem(message) {
  following(() => {
    byId("problem").hidden = !message;
    showAdvice(byId("problem-text"), message);
  });
}

/** Why one cannot talk to this pipeline from this page, if that is so. */
function whyCannotTalk() {
  if (!pipeline.thinks)
    return "This pipeline has no thinker, so it cannot chat or be talked to. For that, start the server with --config voice.";
  if (!pipeline.hears)
    return "This pipeline has no listener. To talk, start the server with --config voice.";
  return microphoneProblem();
}

/** Why the model has no voice to speak with, if that is so. */
function whyNoVoice() {
  if (!pipeline.needs_voice || voices.chosen) return null;
  if (!pipeline.stores)
    return "Add a voice first. This model has none of its own, and to store one the server needs --voices-dir DIR.";
  if (!pipeline.clones)
    return "Add a voice first. This model makes one from a description, which you can post as the prompt to /v1/audio/voices.";
  return "Add a voice first. This model has none of its own.";
}

function showPipeline(description, languages) {
  // A server that comes back as another pipeline needs a session that suits it.
  const changed = ["speaks", "hears", "transcribes"].some(
    (key) => pipeline?.[key] !== description[key],
  );
  if (changed) conversation.disconnect();
  pipeline = description;
  conversation.pipeline = description;
  if (whyCannotTalk()) stopTalking();
  const { thinks, speaks } = pipeline;
  voices.show(pipeline.voices, pipeline.deletable_voices, languages);
  byId("add-voice").hidden = !pipeline.clones;
  chatMode.disabled = !thinks;
  readMode.disabled = !speaks;
  if (thinks && !speaks) chatMode.checked = true;
  if (speaks && !thinks) readMode.checked = true;
  const silent = speaks
    ? ""
    : "This pipeline makes no audio, so replies are text. For speech, give it a talker and a vocoder, as --config default has.";
  showAdvice(byId("missing"), [silent, whyCannotTalk()].filter(Boolean).join(" "));
  modeChanged();
}

function modeChanged() {
  const mode = form.elements.mode.value;
  const ways = whyCannotTalk() ? "Type a message" : "Type a message or press Talk,";
  const outcome = pipeline.speaks
    ? "hear the reply while it is being written"
    : "read the reply as it is written";
  byId("invitation").textContent =
    mode === "read"
      ? "Type or paste a text, and hear it word for word."
      : `${ways} and ${outcome}.`;
  text.placeholder = mode === "read" ? "Text to read aloud" : "Type a message";
  byId("examples").replaceChildren(
    ...EXAMPLES[mode].map((example) => {
      const button = element("button", "", example);
      button.addEventListener("click", () => {
        submit(example);
        byId("stop").focus(); // this button is gone, and the text box would raise a phone's keyboard
      });
      return button;
    }),
  );
  refresh();
}

function refresh() {
  const allow = (id, allowed) => byId(id).setAttribute("aria-disabled", String(!allowed));
  allow("send", pipeline && text.value.trim());
  allow("stop", replies.busy);
  allow("talk", pipeline && !whyCannotTalk());
  byId("talk").setAttribute("aria-pressed", String(Boolean(microphone?.close)));
  const states = [
    [microphone && !microphone.close, "Waiting for the microphone"],
    [microphone && (!online || (draining && !conversation.connected)), "Waiting for the server"],
    [conversation.userIsSpeaking, "Hearing you"],
    [replies.playing, microphone ? "Speaking. Talk to interrupt" : "Speaking"],
    [replies.busy, "Thinking"],
    [microphone, "Listening"],
  ];
  setText(byId("activity"), states.find(([applies]) => applies)?.[1] ?? "");
}

/** Returns whether the message was taken. */
function submit(message) {
  const { length } = [...message];
  if (!length) {
    problem(
      chatMode.checked ? "Type a message first." : "Type or paste the text to read aloud first.",
    );
  } else if (!online) {
    problem(
      refusal ||
        "The server does not answer. Your text is kept: send it again when the page has reconnected.",
    );
  } else if (draining && !(chatMode.checked && conversation.connected)) {
    problem(`${STOPPING} Your text is kept.`);
  } else if (!pipeline.thinks && !pipeline.speaks) {
    problem(whyCannotTalk());
  } else if (whyNoVoice()) {
    problem(whyNoVoice());
  } else if (length > MAX_CHARACTERS) {
    problem(
      `That is ${length} characters, and this page takes ${MAX_CHARACTERS}. For long texts, use omni-serve run --verbatim.`,
    );
  } else {
    problem("");
    replies.unlock();
    if (chatMode.checked) conversation.ask(message);
    else readAloud(message);
    return true;
  }
  return false;
}

async function readAloud(message) {
  try {
    await replies.readAloud(message, voices.chosen, pipeline.times_words);
  } catch (error) {
    problem(error.message);
    edit(message, false);
  }
}

/** An open microphone needs a socket, and a server that is stopping waits for every socket. */
function adjustSocket() {
  if (!draining) {
    if (online && microphone?.close) conversation.connect();
  } else if (!microphone && !replies.busy && !conversation.waiting) {
    conversation.disconnect();
  }
}

async function startTalking() {
  const mine = {};
  microphone = mine;
  problem("");
  replies.unlock();
  refresh();
  try {
    const close = await openMicrophone(
      ({ pcm, peak }) => {
        conversation.listen(pcm);
        styled(byId("level"), { level: Math.min(1, 1.4 * Math.sqrt(peak)).toFixed(1) });
      },
      () => {
        stopTalking();
        problem("The microphone was disconnected. Press Talk to open it again.");
      },
    );
    // Talk was pressed again while the browser asked for permission.
    if (microphone !== mine) return close();
    mine.close = close;
    adjustSocket();
  } catch (error) {
    if (microphone === mine) microphone = null;
    problem(error.message);
  }
  refresh();
}

function stopTalking() {
  if (microphone?.close) {
    microphone.close();
    conversation.fallSilent();
  }
  microphone = null;
  refresh();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!text.value && Date.now() - sentAt < DOUBLE_CLICK_MS) return;
  if (submit(text.value.trim())) {
    text.value = "";
    sentAt = Date.now();
  }
  refresh();
});
text.addEventListener("input", refresh);
text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) form.requestSubmit();
});
form.elements.mode.value = preferredMode.value;
for (const mode of form.elements.mode) {
  mode.addEventListener("change", () => {
    preferredMode.value = mode.value;
    if (pipeline) modeChanged();
  });
}
byId("add-voice").addEventListener("click", () => {
  if (!pipeline.stores)
    return problem("This server stores no voices. To add one, start it with --voices-dir DIR.");
  stopTalking();
  replies.stop();
  problem("");
  askForVoice((name) => {
    voices.add(name);
    wake();
  });
});
byId("stop").addEventListener("click", () => replies.stop());
document.addEventListener("keydown", (event) => event.key === "Escape" && replies.stop());
byId("talk").addEventListener("click", () => {
  if (microphone) return stopTalking();
  if (!pipeline) return;
  const obstacle = whyCannotTalk() ?? whyNoVoice();
  if (obstacle) problem(obstacle);
  else if (draining && !conversation.connected) problem(STOPPING);
  else startTalking();
});
byId("dismiss").addEventListener("click", () => {
  problem("");
  text.focus();
});
byId("new").addEventListener("click", () => {
  replies.stop();
  replies.last = null;
  conversation.disconnect();
  for (const turn of [...turns]) turn.remove();
  adjustSocket();
  clearTimeline();
  problem("");
  byId("announcer").textContent = "Started a new conversation.";
  text.focus();
  refresh();
});

watch({
  described: showPipeline,
  reached(server) {
    const why = server.refusal ?? "";
    const isBack = server.online && !server.draining && (!online || draining);
    // What went wrong while the server was away is over when it is back.
    if (why !== refusal || isBack) problem(why);
    refusal = why;
    online = server.online;
    draining = server.draining ?? false;
    adjustSocket();
    refresh();
  },
  lastReply: () => replies.last,
  inCall: () => microphone !== null || conversation.connected,
});
