// The server's audio: mono, 16 bits, 24 kHz.

export const RATE = 24_000;

export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

export const toBase64 = (buffer) => btoa(String.fromCharCode(...new Uint8Array(buffer)));

/** The audio of one reply. */
export class Recording {
  chunks = [];
  samples = 0;
  #odd = [];

  get seconds() {
    return this.samples / RATE;
  }

  /** Keeps the bytes and returns their samples. A network may cut in the middle of one. */
  add(bytes) {
    const joined = new Uint8Array(this.#odd.length + bytes.length);
    joined.set(this.#odd);
    joined.set(bytes, this.#odd.length);
    const chunk = new Int16Array(joined.buffer, 0, joined.length >> 1);
    this.#odd = joined.slice(chunk.byteLength);
    this.chunks.push(chunk);
    this.samples += chunk.length;
    return chunk;
  }

  wav() {
    const size = 2 * this.samples;
    const format = [1, 1]; // PCM, one channel
    const frame = [2, 16]; // bytes and bits
    const parts = [
      ...["RIFF", Uint32Array.of(36 + size), "WAVE"],
      ...["fmt ", Uint32Array.of(16), Uint16Array.from(format), Uint32Array.of(RATE, 2 * RATE), Uint16Array.from(frame)],
      ...["data", Uint32Array.of(size), ...this.chunks],
    ];
    return new Blob(parts, { type: "audio/wav" });
  }
}
