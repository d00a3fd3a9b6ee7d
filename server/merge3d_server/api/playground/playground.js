// The scene's card, and the connection to the server. The other parts of the page are imported.
import { read } from "./api.js";
import { stop } from "./conversation.js";
import { chosen, dropped, uploads } from "./files.js";
import { $, counted, element, guarded, showError } from "./page.js";
import * as scenes from "./scene.js";
import { on, state, update } from "./state.js";
import "./plan.js";
import "./search.js";
import "./tokens.js";
import "./turns.js";

const LISTED_NOTES = 6;
const WATCH_MS = 1000; // between looks at an index that is being made
const QUIET_LOOKS = 3; // a saved scene, which others can change, is looked at that much less often

function summary({ scene: { name, frames }, overview: { keyframes, focus } }) {
  if (!frames.length) return "";
  let text = `${name ? `${name}: ` : ""}${counted(frames.length, "frame")}`;
  if (keyframes.length && keyframes.length < frames.length) {
    text += `, of which the model sees ${keyframes.length}`;
    if (focus) text += `, and ${focus} that each question chooses`;
  }
  return text;
}

on(["scene", "overview", "status", "pending"], ({ scene, status, pending }) => {
  $("scene").textContent = status || summary(state);
  $("empty").hidden = Boolean(scene.id);
  $("save").hidden = !scene.id || Boolean(scene.name);
  $("export").hidden = !scene.id;
  $("delete").hidden = !scene.name;
  $("reason").textContent = scene.reason ? `No metres: ${scene.reason}.` : "";
  const waiting = pending.flatMap(({ files }) => files).length;
  $("waiting").hidden = !waiting || status !== null;
  $("waiting").firstChild.textContent = `Not uploaded yet: ${counted(waiting, "file")}.`;
});

function drawSaved({ saved, scene }) {
  $("saved").replaceChildren(new Option("Open a saved scene…", ""), ...saved.map(({ id, name }) => new Option(name, id)));
  $("saved").value = scene.name ? scene.id : "";
}
on(["saved", "scene"], drawSaved);

on(["notes"], ({ notes }) => {
  const lines = notes.slice(0, LISTED_NOTES);
  if (notes.length > lines.length) lines.push(`and ${notes.length - lines.length} more`);
  $("skipped").replaceChildren(...lines.map((line) => element("li", {}, line)));
});

on(["undo"], ({ undo }) => {
  $("removed").hidden = !undo;
  $("removed").firstChild.textContent = undo ? `A frame is gone: ${undo.source}.` : "";
});

on(["progress"], ({ progress }) => {
  $("indexing").hidden = !progress;
  if (!progress) return;
  $("indexing").firstChild.textContent = `Indexing for search: ${progress.done} of ${progress.total} pictures`;
  Object.assign($("indexing").lastChild, { max: progress.total, value: progress.done });
});

function add(entries) {
  const { name } = state.scene;
  const question = `Add ${counted(entries.length, "file")} to the saved scene “${name}”, for everyone? To look at them alone, cancel and press “New scene”.`;
  if (!entries.length || (name && !confirm(question))) return;
  return scenes.add(uploads(entries));
}

/** Whether the work on the page may go. The user is asked if there is any. */
function mayLeave() {
  const { scene, pending, turns } = state;
  const losses = [(scene.steps.length || pending.length) && "the frames that are not saved", turns.length && "the conversation"];
  const lost = losses.filter(Boolean).join(" and ");
  if (lost && !confirm(`This discards ${lost}. Go on?`)) return false;
  stop();
  return true;
}

function takeFiles(input) {
  const entries = chosen(input.files);
  input.value = ""; // so that the same files can be chosen again
  return entries;
}

async function importZip(entries) {
  if (!entries.length || !mayLeave()) return;
  const name = entries[0][0].replace(/\.zip$/i, "");
  $("name").value = name; // it stays there to be changed, if it is taken
  await scenes.clear();
  await scenes.add(uploads(entries));
  await scenes.save(name);
}

async function exportZip() {
  const href = URL.createObjectURL(await scenes.exported());
  element("a", { href, download: `${state.scene.name ?? "scene"}.zip` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function connect() {
  $("model").textContent = (await read("v1/models")).data[0].id;
  update({ limits: await read("v1/limits") });
  await scenes.listSaved();
  await scenes.retry();
}

/** Nobody has asked for this, so a server that is away is no error. A scene that has gone is. */
async function look() {
  if (document.hidden || state.status !== null) return;
  const { name } = state.scene;
  try {
    if (!state.limits) return await connect();
    await scenes.refresh();
    await scenes.listSaved();
  } catch (error) {
    if (name && !state.scene.name) showError(error);
  }
}

async function watch() {
  for (let tick = 1; ; tick++) {
    await new Promise((resolve) => setTimeout(resolve, WATCH_MS));
    if (state.progress || (state.scene.name && tick % QUIET_LOOKS === 0)) await look();
  }
}

for (const id of ["files", "folder"]) $(id).onchange = guarded(() => add(takeFiles($(id))));
document.ondragover = (event) => event.preventDefault();
document.ondrop = guarded(async (event) => add(await dropped(event.dataTransfer)));
$("import").onchange = guarded(() => importZip(takeFiles($("import"))));
$("export").onclick = guarded(exportZip);
$("retry").onclick = guarded(connect);
$("discard").onclick = guarded(() => confirm("Discard the files that are not uploaded yet?") && scenes.discard());
$("undo").onclick = guarded(scenes.undo);
$("clear").onclick = guarded(() => mayLeave() && scenes.clear());
$("save").onsubmit = guarded(() => scenes.save($("name").value));
$("save").querySelector("button").onclick = (event) => { if (event.detail > 1) event.preventDefault(); };
$("saved").onchange = guarded(async ({ target: { value } }) => {
  try {
    if (value && mayLeave()) await scenes.open(value);
  } finally {
    drawSaved(state);
  }
});
$("delete").onclick = guarded(() => {
  const { name, edition } = state.scene;
  return confirm(`Delete the saved scene “${name}”, for everyone? This cannot be undone.`) && scenes.deleteSaved(edition);
});
$("error").lastChild.onclick = () => { $("error").hidden = true; };
$("key").value = sessionStorage.apiKey ?? "";
$("key").onchange = guarded(() => {
  sessionStorage.apiKey = $("key").value.trim();
  return connect();
});
addEventListener("focus", look);
document.addEventListener("visibilitychange", look);
connect().catch(showError);
watch();
