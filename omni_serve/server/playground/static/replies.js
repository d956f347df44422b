// The reply that has the floor: its text on the page, and its audio in the one player.

import { byId } from "./dom.js";
import { Recording } from "./pcm.js";
import { Player } from "./player.js";
import { request } from "./server.js";
import { Turn } from "./turns.js";

class Reply {
  recording = new Recording();
  done = false;
  /** The pipeline's request, and for a spoken turn the item that was transcribed for it. */
  id = null;
  heard = null;
  /** Told how many seconds were played, if it is cut short. */
  onStop = () => {};

  constructor(options) {
    this.turn = new Turn("assistant", options);
  }
}

export class Replies {
  /** The newest reply, which the timeline shows. */
  last = null;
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
    this.last = this.#current = new Reply(options);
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
    if (remark) turn.remark(remark);
    if (recording.samples) turn.offer(recording, () => this.#replay(turn));
    // A screen reader is given only what the page does not say aloud itself.
    const news = [recording.samples ? "" : turn.text, remark].filter(Boolean);
    byId("announcer").textContent = news.join(" ");
    this.#changed();
  }

  stop(remark = "Stopped") {
    const [reply, busy, played] = [this.#current, this.busy, this.#player.stop()];
    this.#current = null;
    if (reply && busy) {
      reply.onStop(played);
      if (reply.done) reply.turn.remark(remark);
      this.end(reply, remark);
    }
    this.#changed();
  }

  /** Word for word, and outside the conversation. */
  async readAloud(text, voice) {
    const [reply, abort] = [this.begin({ verbatim: true }), new AbortController()];
    reply.onStop = () => abort.abort();
    reply.turn.write(text);
    try {
      const body = { input: text, voice, response_format: "pcm" };
      const response = await request("v1/audio/speech", { body, signal: abort.signal });
      reply.id = response.headers.get("x-request-id");
      const reader = response.body.getReader();
      for (let piece; !(piece = await reader.read()).done; ) this.hear(reply, piece.value);
      this.end(reply, JSON.parse(response.headers.get("x-omni-warnings") ?? "[]").join("; "));
    } catch (error) {
      if (abort.signal.aborted) return;
      this.end(reply, "Failed");
      // The server breaks the connection after a failure in mid-stream.
      throw reply.id ? new Error("The speech broke off. The server's log has the cause.") : error;
    }
  }

  #replay(turn) {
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
