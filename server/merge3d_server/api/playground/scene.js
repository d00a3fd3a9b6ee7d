// Changes to the scene. They take turns, and each ends with the page showing what the server has.
import { call, cutOff, read } from "./api.js";
import { checkReadable } from "./files.js";
import { random } from "./page.js";
import { NO_SCENE, state, update } from "./state.js";

const REFUSALS = [400, 409, 413, 422]; // sending the same files again would not help
const route = (id) => `v1/scenes/${id}`;
let last = Promise.resolve();

function inTurn(work) {
  last = last.catch(() => {}).then(work);
  return last;
}

const change = (status, work) => (...given) => inTurn(async () => {
  update({ status });
  try {
    await work(...given);
  } finally {
    update({ status: null });
  }
});

function become(scene, more = {}) {
  const old = state.scene;
  update({ scene, ...more });
  if (old.id && old.id !== scene.id && !old.name) call(route(old.id), { method: "DELETE" }).catch(() => {});
}

/** Describe the scene anew, and upload it again if the server has lost it. True if another client changed it. */
async function synchronise() {
  const { id, name, steps, revision, frames } = state.scene;
  if (!id && !steps.length) return false;
  let described = id && (await read(route(id)).catch(nullIfAbsent));
  if (!described && name) {
    become(NO_SCENE, { progress: null });
    await listSaved();
    throw new Error(`The saved scene “${name}” has been deleted from the server.`);
  }
  described ||= await read(route(await replay(steps)));
  const total = described.frames + described.views;
  const isIndexing = !described.indexed && state.limits?.index_model;
  update({ progress: isIndexing ? { done: described.indexed_frames + described.indexed_views, total } : null });
  if (described.revision === revision && frames.length) return false;

  const isChanged = Boolean(name && revision && revision !== described.revision);
  const listed = await read(`${route(described.id)}/frames`);
  const { metres, reason, up } = described;
  const edition = isChanged ? random() : state.scene.edition;
  const scene = { id: described.id, name, steps, edition, revision: described.revision, frames: listed.data, metres, reason, up };
  become(scene, isChanged ? { notes: ["This scene was changed on the server. It is shown as it is now."] } : {});
  return isChanged;
}

function nullIfAbsent(error) {
  if (error.status !== 404) throw error;
  return null;
}

async function replay(steps) {
  let id = null;
  for (const step of steps) id = (await take(step, id, random())).id;
  return id;
}

/** Take one step on the scene with this id, or on a new one. */
async function take({ files, removed }, id, key) {
  if (!files) return read(`${route(id)}/frames?index=${removed}`, { method: "DELETE", key });
  const limit = (await read("v1/limits")).max_body_mb;
  const megabytes = Math.ceil(files.reduce((sum, [, file]) => sum + file.size, 0) / 2 ** 20);
  if (megabytes > limit) {
    const message = `That is ${megabytes} MB; the limit is ${limit} MB. The command \`merge3d scenes add\` can send more.`;
    throw Object.assign(new Error(message), { status: 413 });
  }
  const body = new FormData();
  for (const [path, file] of files) body.append("capture", file, path);
  return read(id ? `${route(id)}/frames` : "v1/scenes", { body, key }).catch(async (error) => {
    if (!error.status) await checkReadable(files);
    throw error;
  });
}

/** The scene after a step that the server has taken. */
function after(step, id) {
  const { name, steps } = state.scene;
  return { ...state.scene, id, steps: name ? [] : [...steps, step], edition: random(), revision: null };
}

/** A loose file that cannot be read is left out. Uploads that fail for another reason stay waiting. */
async function sendPending() {
  const note = (text) => update({ notes: [...state.notes, text[0].toUpperCase() + text.slice(1)] });
  await synchronise();
  while (state.pending.length) {
    const { files, key } = state.pending[0];
    try {
      const { id, notes = [] } = await take({ files }, state.scene.id, key);
      become(after({ files }, id), { pending: state.pending.slice(1) });
      notes.forEach(note);
    } catch (error) {
      if (!REFUSALS.includes(error.status)) throw error;
      const [, name, reason] = error.message.match(/frame \d+ of \d+ \((.*?)\) (?:cannot be read|is too large)[:;] (.*)/s) ?? [];
      const others = files.filter(([path]) => path !== name);
      const isSkipped = others.length < files.length;
      const again = isSkipped && others.length ? [{ files: others, key }] : [];
      update({ pending: [...again, ...state.pending.slice(1)] });
      if (!isSkipped) throw error;
      note(`skipped ${name}: ${reason}`);
    }
    await synchronise();
  }
}

/** What was pointed at in the frames as they were shown may now be something else. */
function refuseIfChanged(isChanged) {
  if (isChanged) throw new Error("The scene has just been changed on the server. It is now shown as it is: please try again.");
}

/** Run `action` on the id of the scene as it is now. With `asShown`, only if the page was showing that. */
export async function withScene(action, { asShown = false } = {}) {
  const { edition } = state.scene;
  await inTurn(synchronise);
  if (!state.scene.id) throw new Error("Add some frames or a video first.");
  refuseIfChanged(asShown && edition !== state.scene.edition);
  return action(state.scene.id);
}

export const refresh = () => inTurn(synchronise);
export const retry = change("Uploading…", sendPending);
export const discard = change("", () => update({ pending: [] }));

export function add(uploads) {
  update({ pending: [...state.pending, ...uploads.map((files) => ({ files, key: random() }))], notes: [] });
  return retry();
}

/** `edition` is that of the scene in which the frame was pointed at. */
export const remove = change("Removing…", async (index, edition) => {
  await synchronise();
  const before = state.scene;
  refuseIfChanged(edition !== before.edition);
  const undo = before.name ? null : { scene: before, source: before.frames[index].source };
  if (undo && before.frames.length === 1) return become(NO_SCENE, { undo });
  await take({ removed: index }, before.id, random());
  become(after({ removed: index }, before.id), { undo });
  await synchronise();
});

export const undo = change("Uploading…", async () => {
  const scene = state.undo?.scene;
  if (!scene) return;
  become({ ...scene, id: await replay(scene.steps), revision: null });
  await synchronise();
});

/** The server copies the scene in one transaction. A retry has the same key, so it meets no clash. */
export const save = change("Saving…", async (name) => {
  await sendPending();
  const { scene } = state;
  if (scene.name || !scene.id) return;
  const body = new FormData();
  body.append("name", name);
  body.append("copy_of", scene.id);
  const saved = await read("v1/scenes", { body, key: scene.edition });
  become({ ...scene, id: saved.id, name: saved.name, steps: [], revision: null }, { undo: null });
  await synchronise();
  await listSaved();
});

const FRESH = { pending: [], turns: [], notes: [], undo: null, progress: null };
export const clear = change("", () => become(NO_SCENE, FRESH));

export const open = change("Opening…", async (id) => {
  const { name } = await read(route(id)).finally(listSaved); // first, so that a failure costs nothing
  become({ ...NO_SCENE, id, name, edition: random() }, FRESH);
  await synchronise();
});

export const deleteSaved = change("Deleting…", async (edition) => {
  await synchronise();
  refuseIfChanged(edition !== state.scene.edition);
  await call(route(state.scene.id), { method: "DELETE" });
  become(NO_SCENE, { progress: null });
  await listSaved();
});

export const exported = () => withScene(async (id) => (await call(`${route(id)}/export`)).blob().catch(cutOff));

export async function listSaved() {
  const saved = (await read("v1/scenes")).data.map(({ id, name }) => ({ id, name }));
  if (JSON.stringify(saved) !== JSON.stringify(state.saved)) update({ saved });
}
