// The way to the server: its address, the API key, and errors in words.

import { StoredValue } from "./storage.js";

const NO_ANSWER = "The server does not answer. Check that it is running.";
const PATIENCE_MS = 10_000;

export const apiKey = new StoredValue("sessionStorage", "key");

export class ServerError extends Error {
  /** `status` is 0 if no answer came. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

function keyHeaders() {
  if (!apiKey.value) return {};
  // A header is bytes, and the server compares the key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(apiKey.value));
  return { authorization: `Bearer ${bytes}` };
}

/** `body` is null if the answer is not JSON, as a proxy's error page is not. */
function refusal(status, body) {
  return new ServerError(body?.error?.message ?? `The server answered ${status}.`, status);
}

/** Sends `json`, if it is given. Without a `signal`, the server has ten seconds to answer. */
export async function request(method, path, { json, signal } = {}) {
  const options = {
    method,
    headers: keyHeaders(),
    signal: signal ?? AbortSignal.timeout(PATIENCE_MS),
  };
  if (json) {
    options.headers["content-type"] = "application/json";
    options.body = JSON.stringify(json);
  }
  let response;
  try {
    response = await fetch(path, options);
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new ServerError(NO_ANSWER);
  }
  if (response.ok) return response;
  throw refusal(response.status, await response.json().catch(() => null));
}

/** Posts a form and resolves to the answer's JSON. Unlike `fetch`, it tells how much has left. */
export function upload(path, form, { signal, onProgress }) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const post = new XMLHttpRequest();
    post.open("POST", path);
    post.responseType = "json";
    for (const [name, value] of Object.entries(keyHeaders())) post.setRequestHeader(name, value);
    post.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    post.onabort = () => reject(signal.reason);
    post.onerror = () => reject(new ServerError(NO_ANSWER));
    post.onload = () => {
      if (post.status === 200 && post.response) resolve(post.response);
      else reject(refusal(post.status, post.response));
    };
    signal.addEventListener("abort", () => post.abort());
    post.send(form);
  });
}

export async function get(path) {
  const response = await request("GET", path);
  return response.json().catch(() => {
    throw new ServerError("The server's answer broke off.");
  });
}

/** A response's server-sent events. Their reader is to stop at the one that it knows as the last. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new ServerError("The server's answer broke off.");
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const event of whole.map((text) => JSON.parse(text.slice("data: ".length)))) {
      if (event.type === "error") throw new ServerError(event.error.message);
      yield event;
    }
  }
}

export function openSocket() {
  const url = new URL("v1/realtime", document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  const key = apiKey.value;
  // A browser cannot set a socket's headers, and a subprotocol has no room for "/" or "=".
  const token = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${token}`] : ["realtime"]);
}
