// Requests to the server. A failure is an Error in words, with the `status` if there was one.
import { session } from "./memory.js";

/** A write that is sent again with its `key` changes nothing. */
export async function call(path, { json, key, cold, ...init } = {}) {
  const headers = { "X-Session-ID": session, ...authorization() };
  if (key) headers["Idempotency-Key"] = key;
  if (cold) headers["X-Merge3D-Cold"] = "1";
  if (json) {
    init.body = JSON.stringify(json);
    headers["Content-Type"] = "application/json";
  }
  const method = init.body ? "POST" : "GET";
  const response = await fetch(path, { method, cache: "no-store", ...init, headers }).catch(lost("The server cannot be reached."));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  let message = body?.error?.message ?? `The server answered ${response.status}.`;
  if (response.status === 401) {
    message = headers.Authorization
      ? "The server rejected this API key. Check it, at the top of the page."
      : "This server needs an API key. Enter it at the top of the page.";
  }
  throw Object.assign(new Error(message), { status: response.status });
}

export const cutOff = lost("The connection broke before the server's answer was complete.");
export const read = async (path, init) => (await call(path, init)).json().catch(cutOff);

/** The chunks of a streamed answer. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(cutOff);
    if (done) throw new Error("The server stopped before the answer was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function authorization() {
  const key = sessionStorage.apiKey;
  const odd = key?.match(/[^ -~]/u);
  if (odd) throw new Error(`The API key holds the character ${odd[0]}, which cannot be sent. Check that it was pasted without quotes.`);
  return key ? { Authorization: `Bearer ${key}` } : {};
}

function lost(message) {
  return (error) => {
    throw error.name === "AbortError" ? error : new Error(message);
  };
}
