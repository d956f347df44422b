// The chat, typed or spoken, over /v1/realtime. The server holds the history; a new socket is
// given the page's copy of it, so a conversation outlives its connection.

import { RATE, fromBase64, toBase64 } from "./pcm.js";
import { Socket } from "./socket.js";
import { Turn, turns } from "./turns.js";

/** Marks an event that removes what the server may have removed already, which is no error. */
const IF_THERE = "if-there";

export class Conversation {
  pipeline = null;
  #voice;
  #socket = null;
  #replies;
  #page;
  #count = 0;
  #asked = new Map(); // a typed question's item id -> its reply, until the server begins that
  #running = new Map(); // response id -> reply
  #cut = new Map(); // item id -> the reply, until the server says what is left of it
  #spoken = new Map(); // item id -> a user's turn that awaits its transcript
  #restored = new Map(); // a turn from an earlier socket -> its item id on this one
  #heard = null;
  #speaking = false;

  /** `page` has `changed()`, `problem(text)`, `unreachable()` and `edit(text, asked)`. */
  constructor(replies, page) {
    this.#replies = replies;
    this.#page = page;
  }

  get userIsSpeaking() {
    return this.#speaking;
  }

  get connected() {
    return this.#socket !== null;
  }

  /** Whether the server owes a reply or a transcript. */
  get waiting() {
    return this.#asked.size + this.#running.size + this.#spoken.size > 0;
  }

  set voice(voice) {
    if (voice === this.#voice) return;
    this.#voice = voice;
    if (voice)
      this.#socket?.send("session.update", {
        session: { type: "realtime", audio: { output: { voice } } },
      });
    else this.disconnect(); // The session's voice is gone, and a new session has the default.
  }

  ask(text) {
    this.#replies.stop();
    this.connect();
    const turn = new Turn("user", { id: this.#newItemId() });
    turn.remembered = text;
    turn.write(text);
    turn.finish();
    this.#asked.set(turn.id, this.#begin());
    this.#socket?.send("conversation.item.create", { event_id: turn.id, item: message(turn) });
  }

  listen(pcm) {
    this.#socket?.send("input_audio_buffer.append", { audio: toBase64(pcm) });
  }

  /** The microphone has closed. Silence lets the server end a turn that was still going on. */
  fallSilent() {
    for (let quarter = 0; quarter < 10; quarter++) this.listen(new Int16Array(RATE / 4).buffer);
  }

  connect() {
    if (this.#socket) return;
    this.#socket = new Socket(this.#handle.bind(this), this.#lost.bind(this));
    const { speaks, hears, transcribes } = this.pipeline;
    const audio = {};
    if (hears) audio.input = { turn_detection: { type: "semantic_vad" } };
    if (transcribes) audio.input = { ...audio.input, transcription: { model: "whisper-1" } };
    if (this.#voice) audio.output = { voice: this.#voice };
    const session = { type: "realtime", output_modalities: [speaks ? "audio" : "text"], audio };
    this.#socket.send("session.update", { session });
    for (const turn of turns) this.#restore(turn);
  }

  #newItemId() {
    this.#count += 1;
    return `page-${this.#count}`;
  }

  /** Gives the server what is remembered of a turn, after the item `previous` or at the end. */
  #restore(turn, previous) {
    if (!turn.remembered?.trim()) return;
    const id = turn.id ?? this.#newItemId();
    this.#restored.set(turn, id);
    this.#socket?.send("conversation.item.create", {
      previous_item_id: previous,
      item: { ...message(turn), id },
    });
  }

  disconnect() {
    this.#socket?.close();
    this.#socket = null;
    this.#heard = null;
    this.#speaking = false;
    this.#restored.clear();
    for (const turn of this.#spoken.values()) turn.remove();
    for (const reply of this.#cut.values()) this.#cutUnaided(reply);
    for (const reply of [...this.#asked.values(), ...this.#running.values()])
      this.#failed(reply, "Cut off");
    for (const held of [this.#asked, this.#running, this.#cut, this.#spoken]) held.clear();
  }

  #lost(reason, opened) {
    const interrupted = this.waiting;
    this.disconnect();
    if (!opened) {
      this.#page.unreachable();
    } else if (interrupted) {
      const cause = reason ? `: ${reason}` : "";
      this.#page.problem(
        `The connection was lost${cause}. The conversation is kept, so you can go on.`,
      );
    }
    this.#page.changed();
  }

  #begin() {
    const reply = this.#replies.begin();
    const socket = this.#socket;
    reply.onStop = (seconds) => {
      reply.playedSeconds = seconds;
      // Whoever speaks before the reply's first word may only be finishing the question.
      reply.unwanted = !this.#speaking;
      if (!socket || socket !== this.#socket) return this.#cutUnaided(reply);
      if (!reply.done)
        socket.send("response.cancel", { event_id: IF_THERE, response_id: reply.id ?? undefined });
      this.#truncate(reply);
      const begun = this.pipeline.speaks ? seconds > 0 : reply.turn.text.trim() !== "";
      if (reply.unwanted && !begun) this.#withdraw(reply);
    };
    return reply;
  }

  /** Leaves out the question of a reply that never came, or the model would get it with the next.
   *  Returns its turns, of which a speaker's pauses can make several. */
  #withdraw(reply) {
    const before = turns.slice(0, Math.max(0, turns.indexOf(reply.turn)));
    const answered = before.findLastIndex(
      (turn) => turn.role === "assistant" && turn.remembered?.trim(),
    );
    const question = before.slice(answered + 1).filter((turn) => turn.id);
    reply.turn.remembered = null;
    for (const turn of question) {
      this.#socket?.send("conversation.item.delete", { event_id: IF_THERE, item_id: turn.id });
      turn.leaveOut((text) => this.#page.edit(text, true));
    }
    return question;
  }

  /** `begun` is whether the conversation keeps something of the reply. */
  #failed(reply, remark, begun = reply.turn.text.trim()) {
    if (reply.done) return;
    this.#replies.end(reply, remark);
    if (begun) return;
    const question = this.#withdraw(reply).at(-1);
    if (question && !reply.heard) this.#page.edit(question.text, false);
  }

  /** Only the page knows how much was really played. The server knows which words those were. */
  #truncate(reply) {
    const { item: item_id, playedSeconds } = reply;
    if (!this.pipeline.speaks || !item_id || playedSeconds === undefined) return;
    this.#cut.set(item_id, reply);
    this.#socket?.send("conversation.item.truncate", {
      item_id,
      content_index: 0,
      audio_end_ms: Math.floor(1000 * playedSeconds),
    });
    this.#socket?.send("conversation.item.retrieve", { item_id });
  }

  /** The session that knew the reply's word times has ended, so the page judges what was heard. */
  #cutUnaided(reply) {
    this.#keepHeard(reply, reply.textUntil(reply.playedSeconds));
    const uncut = this.#restored.get(reply.turn);
    if (!uncut) return;
    this.#restore(reply.turn, uncut);
    this.#socket?.send("conversation.item.delete", { event_id: IF_THERE, item_id: uncut });
  }

  #keepHeard(reply, heard) {
    reply.turn.cut(heard);
    if (reply.unwanted && reply.turn.text && !heard.trim()) this.#withdraw(reply);
  }

  #handle(event) {
    const reply = this.#running.get(event.response_id ?? event.response?.id);
    switch (event.type) {
      case "conversation.item.done":
        return this.#added(event.item.id);
      case "response.created":
        return this.#created(event.response);
      case "response.output_item.added":
        reply.item ??= event.item.id;
        return this.#truncate(reply);
      case "response.output_audio.delta":
        return this.#replies.hear(reply, fromBase64(event.delta));
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta":
        if (reply.done) return;
        reply.turn.write(event.delta);
        reply.turn.remembered = reply.turn.text;
        return;
      case "response.done":
        return this.#done(reply, event.response);
      case "conversation.item.retrieved":
        return this.#retrieved(event.item);
      case "input_audio_buffer.speech_started":
        this.#speaking = true;
        this.#replies.stop("Interrupted");
        return this.#spoken.set(
          event.item_id,
          new Turn("user", { spoken: true, id: event.item_id }),
        );
      case "input_audio_buffer.speech_stopped":
        this.#speaking = false;
        return this.#page.changed();
      case "input_audio_buffer.committed":
        this.#heard = event.item_id;
        if (!this.pipeline.transcribes) this.#transcribed(event.item_id, null);
        return;
      case "conversation.item.input_audio_transcription.delta":
        return this.#spoken.get(event.item_id)?.write(event.delta);
      case "conversation.item.input_audio_transcription.completed":
        return this.#transcribed(event.item_id, event.transcript.trim());
      case "conversation.item.input_audio_transcription.failed":
        this.#transcribed(event.item_id, "");
        return this.#page.problem(`What you said could not be transcribed: ${event.error.message}`);
      case "error":
        return this.#refused(event.error);
    }
  }

  /** Only now is a reply asked for: the question was taken, and any earlier one is withdrawn. */
  #added(tag) {
    if (this.#asked.get(tag)?.done) this.#asked.delete(tag);
    if (this.#asked.has(tag))
      this.#socket.send("response.create", { event_id: tag, response: { metadata: { tag } } });
  }

  #retrieved({ id, content }) {
    const reply = this.#cut.get(id);
    if (this.#cut.delete(id)) this.#keepHeard(reply, content[0]?.transcript ?? "");
  }

  #created({ id, metadata }) {
    const asked = this.#asked.get(metadata?.tag);
    this.#asked.delete(metadata?.tag);
    const reply = asked ?? this.#begin();
    reply.id = id;
    reply.heard = asked ? null : this.#heard;
    this.#running.set(id, reply);
  }

  #done(reply, { id, status, status_details: details, usage, warnings = [] }) {
    this.#running.delete(id);
    reply.whole = status === "completed" || status === "incomplete";
    const remarks = {
      cancelled: "Interrupted",
      incomplete: "Cut at the token limit",
      failed: "Failed",
    };
    const nothing = !reply.turn.text && !reply.recording.samples;
    // Noise is not put to the model at all.
    const empty = nothing && status === "completed" && (!reply.heard || usage.input_tokens > 0);
    const outcome = empty ? "The model gave an empty reply" : remarks[status];
    const remark = [outcome, ...warnings].filter(Boolean).join("; ");
    if (status === "failed") this.#page.problem(details?.error?.message ?? "The reply failed.");
    if (status === "failed" || empty) {
      const begun = this.pipeline.speaks ? reply.recording.samples > 0 : !nothing;
      return this.#failed(reply, remark, begun);
    }
    this.#replies.end(reply, remark);
    // A spoken turn that was only noise, or whose speaker went on, has no reply to show.
    if (reply.heard && nothing) this.#replies.discard(reply);
  }

  /** `text` is null from a model that hears for itself: it gives no transcript. */
  #transcribed(id, text) {
    const turn = this.#spoken.get(id);
    this.#spoken.delete(id);
    if (text === "") return turn?.remove();
    if (!turn) return;
    turn.text = "";
    turn.write(text ?? "Spoken message");
    turn.remembered = text;
    turn.finish();
  }

  #refused({ event_id: tag, message: text }) {
    if (tag === IF_THERE) return;
    if (this.#asked.has(tag)) this.#failed(this.#asked.get(tag), "Failed");
    this.#asked.delete(tag);
    this.#page.problem(text);
  }
}

function message({ id, role, remembered: text }) {
  return {
    id,
    type: "message",
    role,
    content: [{ type: role === "user" ? "input_text" : "output_text", text }],
  };
}
