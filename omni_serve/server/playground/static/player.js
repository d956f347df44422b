// Plays one reply's chunks back to back as they arrive, and knows how much has been heard.

import { RATE } from "./pcm.js";

const LEAD_SECONDS = 0.04;

export class Player {
  #context = null;
  #queued = new Map(); // source -> when it starts
  #done = 0;
  #end = 0;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get playing() {
    return this.#queued.size > 0;
  }

  /** Call it from a click or a key: browsers let only those start sound. */
  unlock() {
    // At the audio's own rate, since chunks that are resampled one by one click where they meet.
    this.#context ??= new AudioContext({ sampleRate: RATE });
    this.#context.resume();
  }

  add(samples) {
    if (!samples.length) return;
    const context = this.#context;
    const buffer = context.createBuffer(1, samples.length, RATE);
    buffer.copyToChannel(
      Float32Array.from(samples, (sample) => sample / 32768),
      0,
    );
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.onended = () => {
      this.#queued.delete(source);
      this.#done += buffer.duration;
      if (!this.playing) this.#onChange();
    };
    const dry = this.#end <= context.currentTime;
    const start = dry ? Math.ceil((context.currentTime + LEAD_SECONDS) * RATE) / RATE : this.#end;
    source.start(start);
    this.#end = start + buffer.duration;
    this.#queued.set(source, start);
    if (this.#queued.size === 1) this.#onChange();
  }

  /** Falls silent. Returns the seconds played since the last stop, not counting gaps. */
  stop() {
    let played = this.#done;
    for (const [source, start] of this.#queued) {
      played += Math.min(Math.max(this.#context.currentTime - start, 0), source.buffer.duration);
      source.onended = null;
      source.stop();
    }
    this.#queued.clear();
    this.#done = 0;
    this.#end = 0;
    return played;
  }
}
