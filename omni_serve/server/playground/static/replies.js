// The current reply: its text on the page, and its audio in the one player.

import { byId } from "./dom.js";
import { Recording, fromBase64 } from "./pcm.js";
import { Player } from "./player.js";
import { events, request } from "./server.js";
import { Turn } from "./turns.js";

/** The pace that is assumed of speech that has no word times, and no end yet. */
const CHARACTERS_PER_SECOND = 15;
const wordSegmenter = new Intl.Segmenter(undefined, { granularity: "word" });

class Reply {
  recording = new Recording();
  done = false;
  /** Whether its audio says all of its text, which that of a reply that broke off does not. */
  whole = false;
  /** The times of its words. Only a text that is read aloud gets them, and not from every model. */
  words = [];
  /** The pipeline's request, and for a spoken turn the item that was transcribed for it. */
  id = null;
  heard = null;
  /** Told how many seconds were played, if it is cut short. */
  onStop = () => {};

  constructor(options) {
    this.turn = new Turn("assistant", options);
  }

  /** The part of its text that the first `seconds` of its audio say. */
  textUntil(seconds) {
    const { text } = this.turn;
    if (this.whole && seconds >= this.recording.seconds) return text;
    const length = this.words.length ? this.#timedLength(seconds) : this.#guessedLength(seconds);
    return text.slice(0, length).trimEnd();
  }

  #timedLength(seconds) {
    let length = 0;
    for (const { word } of this.words.filter(({ start, end }) => start + end < 2 * seconds)) {
      // A word comes without its Markdown, so it may not be found.
      const at = this.turn.text.indexOf(word, length);
      if (at >= 0) length = at + word.length;
    }
    return length;
  }

  #guessedLength(seconds) {
    const { text } = this.turn;
    let total = this.recording.seconds;
    if (!this.whole) total = Math.max(total, text.length / CHARACTERS_PER_SECOND);
    const word = wordSegmenter.segment(text).containing((text.length * seconds) / total);
    return word?.index ?? text.length;
  }
}

export class Replies {
  /** The newest reply, which the timeline shows. */
  last = null;
  #beforeLast = null;
  #current = null;
  #sounding = null;
  #player = new Player(() => this.#changed());
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get playing() {
    return this.#player.playing;
  }

  get busy() {
    return this.playing || this.#current?.done === false;
  }

  unlock() {
    this.#player.unlock();
  }

  begin(options) {
    this.stop();
    this.#beforeLast = this.last;
    this.#current = new Reply(options);
    this.last = this.#current;
    this.#sound(this.last.turn);
    return this.last;
  }

  hear(reply, bytes) {
    if (reply === this.#current) this.#player.add(reply.recording.add(bytes));
  }

  end(reply, remark) {
    if (reply.done) return;
    const { turn, recording } = reply;
    reply.done = true;
    turn.finish();
    if (reply === this.#current && recording.silent) remark = "Nothing in this can be said aloud";
    if (remark) turn.remark(remark);
    if (recording.samples) turn.offer(recording, () => this.#replay(turn));
    // A screen reader is given only what the page does not say aloud itself.
    const news = [recording.samples ? "" : turn.text, remark].filter(Boolean);
    byId("announcer").textContent = news.join(" ");
    this.#changed();
  }

  /** As if it had never begun. */
  discard(reply) {
    reply.turn.remove();
    if (reply === this.last) this.last = this.#beforeLast;
  }

  stop(remark = "Stopped") {
    const reply = this.#current;
    const busy = this.busy;
    const played = this.#player.stop();
    this.#current = null;
    if (reply && busy) {
      reply.onStop(played);
      if (reply.done) reply.turn.remark(remark);
      this.end(reply, remark);
    }
    this.#changed();
  }

  /** Word for word, and outside the conversation. */
  async readAloud(text, voice, timed) {
    const reply = this.begin({ verbatim: true });
    const abort = new AbortController();
    reply.turn.write(text);
    reply.onStop = (seconds) => {
      abort.abort();
      reply.turn.cut(reply.textUntil(seconds));
    };
    try {
      const json = {
        input: text,
        voice,
        response_format: "pcm",
        stream_format: "sse",
        word_timings: timed,
      };
      const response = await request("POST", "v1/audio/speech", { json, signal: abort.signal });
      reply.id = response.headers.get("x-request-id");
      for await (const event of events(response)) {
        reply.words.push(...(event.words ?? []));
        reply.whole = event.type === "speech.audio.done";
        if (reply.whole) return this.end(reply, event.warnings.join("; "));
        this.hear(reply, fromBase64(event.audio));
      }
    } catch (error) {
      if (abort.signal.aborted) return;
      this.end(reply, "Failed");
      throw error;
    }
  }

  #replay(turn) {
    // A reply that has all arrived stays whole: it can be played again at any time.
    if (this.#current?.done) {
      if (this.playing) this.#current.onStop(this.#current.recording.seconds);
      this.#current = null;
    }
    this.stop();
    this.unlock(); // a phone suspends the sound of a page that was left
    this.#sound(turn);
    for (const chunk of turn.recording.chunks) this.#player.add(chunk);
  }

  #sound(turn) {
    this.#sounding?.item.classList.remove("playing");
    this.#sounding = turn;
    this.#changed();
  }

  #changed() {
    this.#sounding?.item.classList.toggle("playing", this.playing);
    this.#onChange();
  }
}
