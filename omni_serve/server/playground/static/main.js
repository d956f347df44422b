// The controls: what each does, and which of them the pipeline and the browser allow.

import { Conversation } from "./conversation.js";
import { byId, element, setText, styled } from "./dom.js";
import { microphoneProblem, openMicrophone } from "./microphone.js";
import { Replies } from "./replies.js";
import { clearTimeline } from "./timeline.js";
import { following, turns } from "./turns.js";
import { askForVoice } from "./voice.js";
import { wake, watch } from "./watch.js";

/** The page holds a reply's audio in memory, and this is about ten minutes of it. */
const MAX_CHARACTERS = 10_000;
const EXAMPLES = {
  chat: ["Why is the sky blue?", "Tell me a very short story.", "How do I make tea?"],
  read: ["Dr. Lee paid $42.50 on March 3rd.", "The quick brown fox jumps over the lazy dog."],
};

const form = byId("composer");
const text = byId("text");
const voice = byId("voice");
const [chatMode, readMode] = form.elements.mode;
let pipeline = null;
let online = false;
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
  edit(message, asked) {
    if (!asked && text.value) return;
    text.value = message;
    if (asked) text.focus();
    refresh();
  },
  unreachable() {
    stopTalking();
    problem(
      "Cannot open the socket to /v1/realtime. Check that the server runs and that any proxy passes WebSockets and the Host header, then try again.",
    );
  },
});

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

function showPipeline(description) {
  // A server that comes back as another pipeline needs a session that suits it.
  const changed = ["speaks", "hears", "transcribes"].some(
    (key) => pipeline?.[key] !== description[key],
  );
  if (changed) conversation.disconnect();
  pipeline = description;
  conversation.pipeline = description;
  if (whyCannotTalk()) stopTalking();
  const { thinks, speaks, voices } = pipeline;
  const chosen = voice.value;
  voice.replaceChildren(...voices.map((name) => new Option(name, name, false, name === chosen)));
  conversation.voice = voice.value || undefined;
  byId("voice-field").hidden = !voices.length;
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
    [microphone && !online, "Waiting for the server"],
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
  } else if (!pipeline.thinks && !pipeline.speaks) {
    problem(whyCannotTalk());
  } else if (length > MAX_CHARACTERS) {
    problem(
      `That is ${length} characters, and this page takes ${MAX_CHARACTERS}. For long texts, use omni-serve run --verbatim.`,
    );
  } else {
    problem("");
    replies.unlock();
    if (chatMode.checked) conversation.ask(message);
    else
      replies
        .readAloud(message, voice.value || undefined, pipeline.times_words)
        .catch((error) => problem(error.message));
    return true;
  }
  return false;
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
    if (online) conversation.connect();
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
  if (submit(text.value.trim())) text.value = "";
  refresh();
});
text.addEventListener("input", refresh);
text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
for (const mode of form.elements.mode)
  mode.addEventListener("change", () => pipeline && modeChanged());
voice.addEventListener("change", () => {
  conversation.voice = voice.value;
});
byId("add-voice").addEventListener("click", () => {
  if (!pipeline.stores)
    return problem("This server stores no voices. To add one, start it with --voices-dir DIR.");
  stopTalking();
  replies.stop();
  problem("");
  askForVoice((name) => {
    // The next poll brings the whole list, and keeps what is chosen.
    if (!pipeline.voices.includes(name)) voice.add(new Option(name));
    voice.value = name;
    conversation.voice = name;
    wake();
  });
});
byId("stop").addEventListener("click", () => replies.stop());
document.addEventListener("keydown", (event) => event.key === "Escape" && replies.stop());
byId("talk").addEventListener("click", () => {
  if (microphone) stopTalking();
  else if (pipeline && whyCannotTalk()) problem(whyCannotTalk());
  else if (pipeline) startTalking();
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
  if (online && microphone?.close) conversation.connect();
  clearTimeline();
  problem("");
  byId("announcer").textContent = "Started a new conversation.";
  text.focus();
  refresh();
});

watch({
  described: showPipeline,
  reached(reached, why = "") {
    // What went wrong while the server was away is over when it is back.
    if (why !== refusal || (reached && !online)) problem(why);
    refusal = why;
    online = reached;
    if (online && microphone?.close) conversation.connect();
    refresh();
  },
  lastReply: () => replies.last,
  listening: () => microphone !== null,
});
