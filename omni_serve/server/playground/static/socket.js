// One connection to /v1/realtime. Events can be sent from the start: they wait until it opens.

import { openSocket } from "./server.js";

const MAX_UNSENT_BYTES = 2 << 20; // half a minute of the microphone

export class Socket {
  #socket = openSocket();
  #waiting = [];
  #waitingBytes = 0;
  #onLost;

  /** `onLost(reason, opened)` is called at most once, and not after `close`. */
  constructor(onEvent, onLost) {
    this.#onLost = onLost;
    this.#socket.onopen = () => {
      for (const text of this.#waiting) this.#socket.send(text);
      this.#waiting = null;
      this.#waitingBytes = 0;
    };
    this.#socket.onmessage = ({ data }) => onEvent(JSON.parse(data));
    this.#socket.onclose = ({ reason }) => onLost(reason, !this.#waiting);
  }

  send(type, fields = {}) {
    const text = JSON.stringify({ type, ...fields });
    if (this.#waitingBytes + this.#socket.bufferedAmount > MAX_UNSENT_BYTES) {
      this.close();
      this.#onLost("the network is too slow for the microphone", !this.#waiting);
    } else if (this.#waiting) {
      this.#waiting.push(text);
      this.#waitingBytes += text.length;
    } else if (this.#socket.readyState === WebSocket.OPEN) {
      this.#socket.send(text);
    }
  }

  close() {
    this.#socket.onopen = null;
    this.#socket.onmessage = null;
    this.#socket.onclose = null;
    this.#socket.close();
  }
}
