// The way to the server: its address, the API key, and errors in words.

const KEY = "omni-serve-key";

export class ServerError extends Error {
  /** `status` is 0 if no answer came. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch (error) {
  console.info("The API key will not outlast a reload:", error);
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY, value);
  } catch (error) {
    console.info("The API key will not outlast a reload:", error);
  }
}

/** A GET, or a POST of `body`: a form as it is, anything else as JSON. */
export async function request(path, { body, signal } = {}) {
  const headers = {};
  // A header is bytes, and the server compares the key's UTF-8.
  if (key)
    headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  if (body && !(body instanceof FormData)) {
    headers["content-type"] = "application/json";
    body = JSON.stringify(body);
  }
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new ServerError("The server does not answer. Check that it is running.");
  }
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const refusal = await response.json().catch(() => null);
  throw new ServerError(
    refusal?.error?.message ?? `The server answered ${response.status}.`,
    response.status,
  );
}

export async function get(path) {
  const response = await request(path, { signal: AbortSignal.timeout(10_000) });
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
  // A browser cannot set a socket's headers, and a subprotocol has no room for "/" or "=".
  const token = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${token}`] : ["realtime"]);
}
