const random = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
// A balancer hashes this, so that every request of the tab reaches the replica with its scene.
export const session = (sessionStorage.session ??= random());

export async function call(path, { json, once, ...init } = {}) {
  const headers = { "X-Session-ID": session };
  if (once) headers["Idempotency-Key"] = random(); // a browser sends again when a connection drops
  if (sessionStorage.apiKey) headers.Authorization = `Bearer ${sessionStorage.apiKey}`;
  if (json) [init.body, headers["Content-Type"]] = [JSON.stringify(json), "application/json"];
  const response = await fetch(path, { method: init.body ? "POST" : "GET", ...init, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = response.status === 401
    ? "This server needs a valid API key. Enter it at the top of the page."
    : body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const read = async (path, init) => (await call(path, init)).json();

/** The chunks of a streamed answer. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The server stopped before the answer was complete.");
}
