import { read } from "./api.js";
import { chosen, dropped, uploads } from "./files.js";
import { ask, drawTurns, restoreTurns, stop } from "./conversation.js";
import { drawFrames } from "./frames.js";
import { recall, remember } from "./memory.js";
import { $, counted, element, guarded, latest } from "./page.js";
import { resetPlan, showFrame, showKeyframes } from "./plan.js";
import * as store from "./scene.js";
import { showMerge } from "./tokens.js";

const METHODS = {
  "merge3d-tuned": "Tuned on your frames",
  "merge3d-plus": "Blend similar tokens",
  merge3d: "As in the Merge3D paper",
  "visionzip-2d": "Baseline: by 2D attention",
  "visionzip-3d": "Baseline: by 3D attention",
  randomzip: "Baseline: at random",
};
const FIELDS = ["question", "retention", "method", "effort", "keyframes", "length", "temperature", "labels"];
const LISTED_SKIPS = 6;
const { scene } = store;
const nextSignal = latest();
let changes = 0; // of the scene, that have yet to finish
let connected = false;

const options = () => ({
  retention: $("retention").value / 100,
  encoder_retention: Number($("effort").value),
  ...($("method").value && { method: $("method").value }),
  ...($("keyframes").value && { keyframes: Number($("keyframes").value) }),
});
const valueOf = (id) => ($(id).type === "checkbox" ? "checked" : "value");

async function showScene() {
  const signal = nextSignal();
  $("empty").hidden = !!scene.id;
  $("save").hidden = !scene.id || !!scene.name;
  $("saved").value = scene.name ? scene.id : "";
  $("scene").textContent = scene.id ? `${scene.name ? `${scene.name}: ` : ""}${counted(scene.frames.length, "frame")}` : "";
  $("reason").textContent = scene.reason ? `No metres: ${scene.reason}.` : "";
  drawTurns();
  const described = scene.id && (await store.withScene((id) => read(`v1/scenes/${id}?${new URLSearchParams(options())}`, { signal })));
  const keyframes = described ? described.keyframes.map(({ index }) => index) : [];
  if (keyframes.length < scene.frames.length) $("scene").append(`, of which the model sees ${keyframes.length}${described.focus ? `, and ${described.focus} that each question chooses` : ""}`);
  drawFrames(keyframes, (index) => changes || change("Removing…", () => store.remove(index)));
  showKeyframes(keyframes);
  await Promise.all([showMerge(scene.id && options()), $("viewer").hidden && scene.id && showFrame(keyframes[0])]);
}

/** Whatever becomes of a change, the page then shows the scene as it is. */
async function change(status, action) {
  $("scene").textContent = status;
  changes++;
  try {
    await action();
  } finally {
    resetPlan();
    if (!--changes) await showScene();
  }
}

function add(entries) {
  const skipped = [];
  $("skipped").replaceChildren();
  const skip = (note) => {
    const more = skipped.push(note[0].toUpperCase() + note.slice(1)) - LISTED_SKIPS;
    const lines = [...skipped.slice(0, LISTED_SKIPS), ...(more > 0 ? [`and ${more} more`] : [])];
    $("skipped").replaceChildren(...lines.map((line) => element("li", {}, line)));
  };
  return change("Uploading…", () => store.add(entries.then(uploads), skip));
}

async function listSaved() {
  const saved = (await read("v1/scenes")).data.map(({ id, name }) => new Option(name, id));
  $("saved").replaceChildren(new Option("Open a saved scene…", ""), ...saved);
  $("saved").value = scene.name ? scene.id : "";
}

async function switchTo(action) {
  $("skipped").replaceChildren();
  await change("Opening…", async () => {
    await action();
    await restoreTurns();
  });
}

async function connect() {
  $("model").textContent = (await read("v1/models")).data[0].id;
  await listSaved();
  if (connected) return showScene();
  connected = true;
  const { methods } = await read("v1/limits");
  $("method").replaceChildren(...methods.map((name) => new Option(`${METHODS[name]} (${name})`, name)));
  for (const [id, value] of Object.entries((await recall("settings")) ?? {})) $(id)[valueOf(id)] = value;
  $("retention").oninput();
  await restoreTurns(await recall("turns"));
  const kept = await recall("scene");
  if (kept && !scene.id && !changes) await change("Opening…", () => store.restore(kept));
}

for (const id of ["files", "folder"]) {
  $(id).onchange = guarded(() => {
    const entries = chosen($(id).files);
    $(id).value = ""; // so that the same files can be chosen again
    return add(Promise.resolve(entries));
  });
}
document.ondragover = (event) => event.preventDefault();
document.ondrop = guarded((event) => add(dropped(event.dataTransfer)));
$("clear").onclick = guarded(() => switchTo(store.clear));
$("saved").onchange = guarded(({ target: { value, selectedOptions: [{ text }] } }) => value && switchTo(() => store.open(value, text)));
$("save").onsubmit = guarded(() => change("Saving…", () => store.save($("name").value).then(listSaved)));
for (const id of ["retention", "method", "effort", "keyframes", "all"]) $(id).onchange = guarded(showScene);
$("retention").oninput = () => { $("percent").textContent = $("retention").ariaValueText = `${$("retention").value}%`; };
$("form").oninput = () => remember("settings", Object.fromEntries(FIELDS.map((id) => [id, $(id)[valueOf(id)]])));
$("form").onsubmit = guarded(() => ask($("question").value, {
  merge3d: { ...options(), frame_labels: $("labels").checked },
  max_tokens: Number($("length").value),
  temperature: Number($("temperature").value),
}));
$("form").addEventListener("invalid", () => { $("form").querySelector("details").open = true; }, true);
$("ask").onclick = (event) => { if (event.detail > 1) event.preventDefault(); }; // a double click asks once
$("stop").onclick = stop;
$("restart").onclick = guarded(() => restoreTurns());
$("error").lastChild.onclick = () => { $("error").hidden = true; };
$("key").value = sessionStorage.apiKey ?? "";
$("key").onchange = guarded(() => {
  sessionStorage.apiKey = $("key").value.trim();
  return connect();
});
$("retention").oninput();
guarded(connect)();
