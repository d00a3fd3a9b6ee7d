// The scene on the server. Changes take turns, so the last one that was made is the one that stays.
import { call, read } from "./api.js";
import { remember } from "./memory.js";

/** `steps` made the scene, and make it again: `{ files }` or `{ removed }`. A named one has none. */
export const scene = { id: null, name: null, steps: [], frames: [], metres: false, reason: null, up: null };
let last = Promise.resolve();
const inTurn = (change) => (...given) => (last = last.catch(() => {}).then(() => change(...given)));

async function become(id, name, steps) {
  const frames = id ? (await read(`v1/scenes/${id}/frames`)).data : [];
  const { metres = false, reason = null, up = null } = id ? await read(`v1/scenes/${id}`) : {};
  if (scene.id && scene.id !== id && !scene.name) call(`v1/scenes/${scene.id}`, { method: "DELETE" }).catch(() => {});
  Object.assign(scene, { id, name, steps, frames, metres, reason, up });
  await remember("scene", { id, name, steps });
}

/** Take one step on the scene with this id, or on a new one. */
async function take({ files, removed }, id, name) {
  if (!files) return read(`v1/scenes/${id}/frames?index=${removed}`, { method: "DELETE", once: true });
  const limit = (await read("v1/limits")).max_body_mb;
  const megabytes = files.reduce((sum, [, file]) => sum + file.size, 0) / 2 ** 20;
  if (megabytes > limit) throw new Error(`That is ${Math.ceil(megabytes)} MB; the limit is ${limit} MB. The command \`merge3d scenes add\` can send more.`);
  const body = new FormData();
  for (const [path, file] of files) body.append("capture", file, path);
  if (name && !id) body.append("name", name);
  return read(id ? `v1/scenes/${id}/frames` : "v1/scenes", { body, once: true });
}

async function replay(steps, name = null) {
  let id = null;
  for (const step of steps) ({ id } = await take(step, id, name));
  await become(id, name, steps);
}

/** Run `action` on the scene's id, uploading the scene again if the server has lost it. */
async function stored(action) {
  try {
    return await action(scene.id);
  } catch (error) {
    if (error.status !== 404 || scene.name || !scene.steps.length) throw error;
    await replay(scene.steps);
    return action(scene.id);
  }
}

export async function withScene(action) {
  await last.catch(() => {});
  if (!scene.id) throw new Error("Add some frames or a video first.");
  return stored(action);
}

/** A loose file that cannot be read is left out. `onNote` is told that, and what the server left out. */
async function addFiles(files, onNote) {
  try {
    const { id, notes = [] } = await stored((id) => take({ files }, id));
    notes.forEach((note) => onNote(note));
    await become(id, scene.name, [...scene.steps, { files }]);
  } catch (error) {
    const [, name, reason] = error.message.match(/frame \d+ of \d+ \((.*?)\) (?:cannot be read|is too large)[:;] (.*)/s) ?? [];
    const others = files.filter(([path]) => path !== name);
    if (others.length === files.length) throw error;
    onNote(`skipped ${name}: ${reason}`);
    if (others.length) await addFiles(others, onNote);
  }
}

/** `coming` is a promise of uploads. */
export const add = inTurn(async (coming, onNote) => {
  for (const files of await coming) await addFiles(files, onNote);
});

export const remove = inTurn(async (removed) => {
  if (scene.frames.length === 1) return become(null, null, []);
  await stored((id) => take({ removed }, id));
  await become(scene.id, scene.name, [...scene.steps, { removed }]);
});
export const save = inTurn((name) => replay(scene.steps, name));
export const clear = inTurn(() => become(null, null, []));
export const open = inTurn((id, name) => become(id, name, []));
export const restore = inTurn(async ({ id, name, steps = [] }) => {
  Object.assign(scene, { id, name, steps });
  if (id) await stored((id) => become(id, scene.name, scene.steps));
});
