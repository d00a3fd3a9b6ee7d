import { drawMerge, drawPlan, findBoxes, tokenAt } from "./drawing.js";

const $ = (id) => document.getElementById(id);
// A balancer hashes this, so that every request of the page reaches the replica with its scene.
const session = crypto.getRandomValues(new Uint32Array(4)).join("-");
let files = [];
let scene = null; // a promise of the stored scene and its picture
let shown = null; // the merge on the canvas, with its picture
let merging = null;
let asking = null;

async function call(path, init = {}) {
  const headers = { "X-Session-ID": session, ...init.headers };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value.trim()}`;
  const response = await fetch(path, { ...init, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = response.status === 401
    ? "This server needs a valid API key. Enter it at the top of the page."
    : body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** An event handler that shows its failure in words. */
const guarded = (action) => async (event) => {
  $("error").hidden = true;
  try {
    await action(event);
  } catch (error) {
    if (error.name === "AbortError") return;
    $("error").textContent = error.message;
    $("error").hidden = false;
  }
};

async function upload() {
  if (!files.length) throw new Error("Add some frames or a video first.");
  const body = new FormData();
  for (const file of files) body.append("frames", file);
  $("scene").textContent = "Uploading…";
  try {
    const stored = await (await call("v1/scenes", { method: "POST", body })).json();
    const picture = await call(`v1/scenes/${stored.id}/merge.png?retention=1`);
    $("scene").textContent = `${stored.frames} frames, ${stored.visual_tokens} visual tokens`;
    return { ...stored, picture: await createImageBitmap(await picture.blob()) };
  } catch (error) {
    $("scene").textContent = "or click to choose";
    throw error;
  }
}

/** Run `action` on the stored scene, uploading it again if the server has lost it. */
async function withScene(action) {
  const current = () => (scene ??= upload().catch((error) => { scene = null; throw error; }));
  try {
    return await action(await current());
  } catch (error) {
    if (error.status !== 404) throw error;
    scene = null;
    return action(await current());
  }
}

const options = () => ({ retention: $("retention").value / 100, method: $("method").value });
const seconds = (since) => `${((performance.now() - since) / 1000).toFixed(2)} s`;

async function choose(chosen) {
  const usable = [...chosen].filter((file) => !file.name.startsWith(".") && !file.type.startsWith("text/"));
  if (!usable.length) throw new Error("None of those files is an image or a video.");
  files = usable.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  asking?.abort();
  scene?.then(({ id }) => call(`v1/scenes/${id}`, { method: "DELETE" })).catch(() => {});
  scene = shown = null;
  $("merge").hidden = $("boxes").hidden = true;
  $("empty").hidden = false;
  for (const id of ["answer", "timing", "counts", "group"]) $(id).textContent = "";
  await showMerge();
}

async function showMerge() {
  if (!files.length) return;
  merging?.abort();
  const { signal } = (merging = new AbortController());
  await withScene(async ({ id, picture }) => {
    signal.throwIfAborted();
    const start = performance.now();
    $("counts").textContent = "encoding and merging…";
    $("merge").classList.add("stale");
    const reply = await call(`v1/scenes/${id}/merge?${new URLSearchParams(options())}`, { signal });
    shown = { ...(await reply.json()), picture };
    $("counts").textContent = `${shown.assignment.length} → ${shown.kept.length} in ${seconds(start)}`;
  });
  $("merge").classList.remove("stale");
  $("merge").hidden = false;
  $("empty").hidden = true;
  showGroup(null);
}

function showGroup(token) {
  if (!shown) return;
  const group = shown.assignment[token] ?? -1;
  drawMerge($("merge"), shown, group);
  const members = shown.assignment.flatMap((other, index) => (other === group ? [index] : []));
  const views = new Set(members.map((index) => Math.floor(index / (shown.rows * shown.columns))));
  $("group").textContent = group < 0
    ? "Kept tokens are outlined; the others take the colour of the token they joined. Point at one to follow its group across views."
    : `This group holds ${members.length} token(s) from ${views.size} view(s).`;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  }
  throw new Error("The server stopped before the answer was complete.");
}

async function ask() {
  const { signal } = (asking = new AbortController());
  const start = performance.now();
  let first, usage, cut, text = "";
  $("ask").textContent = "Stop";
  $("answer").textContent = $("timing").textContent = "";
  $("boxes").hidden = true;
  try {
    const response = await withScene(({ id }) => call("v1/chat/completions", {
      method: "POST",
      signal,
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({
        messages: [{ role: "user", content: [
          { type: "image_url", image_url: { url: `scene:${id}` } },
          { type: "text", text: $("question").value },
        ] }],
        merge3d: { ...options(), frame_labels: $("labels").checked },
        temperature: 0,
        max_tokens: 1024,
        stream: true,
        stream_options: { include_usage: true },
      }),
    }));
    for await (const chunk of events(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      text += chunk.choices[0]?.delta.content ?? "";
      if (text) first ??= seconds(start);
      usage = chunk.usage ?? usage;
      cut ||= chunk.choices[0]?.finish_reason === "length";
      $("answer").textContent = text.trimStart();
    }
  } finally {
    asking = null;
    $("ask").textContent = "Ask";
  }
  $("timing").textContent = `First token ${first ?? seconds(start)}, total ${seconds(start)}. `
    + `${usage.prompt_tokens} prompt and ${usage.completion_tokens} answer tokens${cut ? " (cut off)" : ""}.`;
  const boxes = findBoxes(text);
  $("boxes").hidden = !boxes.length;
  if (boxes.length) drawPlan($("plan"), boxes);
}

async function showModel() {
  $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
}

$("files").onchange = guarded(() => $("files").files.length && choose($("files").files));
document.ondragover = (event) => event.preventDefault();
document.ondrop = guarded((event) => { event.preventDefault(); return choose(event.dataTransfer.files); });
$("retention").oninput = () => { $("percent").textContent = `${$("retention").value}%`; };
$("retention").onchange = $("method").onchange = guarded(showMerge);
$("key").onchange = guarded(async () => { await showModel(); await showMerge(); });
$("form").onsubmit = guarded((event) => { event.preventDefault(); return asking ? asking.abort() : ask(); });
$("merge").onpointermove = (event) => showGroup(tokenAt($("merge"), shown, event));
$("merge").onpointerleave = () => showGroup(null);
$("retention").oninput();
guarded(showModel)();
