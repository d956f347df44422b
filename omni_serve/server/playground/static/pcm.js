// The server's audio: mono, 16 bits, 24 kHz.

export const RATE = 24_000;

export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

export const toBase64 = (buffer) => btoa(String.fromCharCode(...new Uint8Array(buffer)));

/** The audio of one reply. */
export class Recording {
  chunks = [];
  samples = 0;

  get seconds() {
    return this.samples / RATE;
  }

  /** Whether there is audio, and nothing to hear in it. */
  get silent() {
    return this.samples > 0 && this.chunks.every((chunk) => !chunk.some(Boolean));
  }

  /** Keeps the bytes and returns their samples. */
  add(bytes) {
    const chunk = new Int16Array(bytes.buffer);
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
      ...[
        "fmt ",
        Uint32Array.of(16),
        Uint16Array.from(format),
        Uint32Array.of(RATE, 2 * RATE),
        Uint16Array.from(frame),
      ],
      ...["data", Uint32Array.of(size), ...this.chunks],
    ];
    return new Blob(parts, { type: "audio/wav" });
  }
}
