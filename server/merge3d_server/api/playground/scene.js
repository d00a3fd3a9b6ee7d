// The scene on the server. Changes take turns, so the last one that was made is the one that stays.
import { call, read } from "./api.js";
import { remember } from "./memory.js";

const NO_DEPTH = new Blob(["P5 1 1 65535\n\0\0"]);
const NO_CAMERA = { fx: 1, fy: 1, cx: 0, cy: 0, depth_scale: 0.001, camera_to_world: null };

/** `views` are the files, which a scene that was opened by name does not have. */
export const scene = { id: null, name: null, views: [], frames: [] };
let last = Promise.resolve();
const inTurn = (change) => (...given) => (last = last.catch(() => {}).then(() => change(...given)));

async function become(id, name, views) {
  const frames = id ? (await read(`v1/scenes/${id}/frames`)).data : [];
  if (scene.id && scene.id !== id && !scene.name) call(`v1/scenes/${scene.id}`, { method: "DELETE" }).catch(() => {});
  Object.assign(scene, { id, name, views, frames });
  await remember("scene", { id, name, views });
}

async function post(views, id, name) {
  const limits = await read("v1/limits");
  const megabytes = views.reduce((sum, { file, depth }) => sum + file.size + (depth?.size ?? 0), 0) / 2 ** 20;
  if (views.length > limits.max_scene_frames) throw new Error(`That is ${views.length} frames; the limit is ${limits.max_scene_frames}.`);
  if (megabytes > limits.max_body_mb) throw new Error(`That is ${Math.ceil(megabytes)} MB; the limit is ${limits.max_body_mb} MB.`);
  const body = new FormData();
  for (const { file } of views) body.append("frames", file, file.name);
  if (views.some((view) => view.depth)) {
    for (const { depth } of views) body.append("depths", depth ?? NO_DEPTH);
    const columns = Object.entries(NO_CAMERA).map(([field, none]) => [field, views.map(({ camera }) => camera?.[field] ?? none)]);
    body.append("cameras", new Blob([JSON.stringify(Object.fromEntries(columns))]));
  }
  if (name) body.append("name", name);
  return read(id ? `v1/scenes/${id}/frames` : "v1/scenes", { body, once: true });
}

/** Send views in runs, with each video or animation alone, and note how many frames each gave. */
async function send(views, id, name, onBad) {
  const moves = ({ file }) => !/\.(jpe?g|png|hei[cf]|tiff?|bmp)$/i.test(file.name);
  const [pending, sent] = [[...views], []];
  let frames = id ? scene.frames.length : 0;
  while (pending.length) {
    const end = pending.findIndex(moves);
    const run = pending.slice(0, end < 0 ? undefined : Math.max(end, 1));
    try {
      const stored = await post(run, id, id ? null : name);
      sent.push(...run.map((view) => ({ ...view, count: (stored.frames - frames) / run.length })));
      [id, frames] = [stored.id, stored.frames];
      pending.splice(0, run.length);
    } catch (error) {
      const [, number, reason] = error.message.match(/frame (\d+) of \d+.*?(?:cannot be read|is too large)[:;] (.*)/s) ?? [];
      if (!onBad || !number) throw Object.assign(error, { sent, id });
      onBad(`${pending.splice(number - 1, 1)[0].file.name}: ${reason}`);
    }
  }
  return { id, sent };
}

async function replace(views, name = null) {
  const { id, sent } = await send(views, null, name);
  await become(id, name, sent);
}

/** Run `action` on the scene's id, uploading the scene again if the server has lost it. */
async function stored(action) {
  try {
    return await action(scene.id);
  } catch (error) {
    if (error.status !== 404 || scene.name || !scene.views.length) throw error;
    await replace(scene.views);
    return action(scene.id);
  }
}

export async function withScene(action) {
  await last.catch(() => {});
  if (!scene.id) throw new Error("Add some frames or a video first.");
  return stored(action);
}

/** `coming` is a promise of views. One that cannot be read is left out and reported to `onBad`. */
export const add = inTurn(async (coming, onBad) => {
  const views = await coming;
  const keep = ({ id, sent }) => become(id, scene.name, [...scene.views, ...sent]);
  await keep(await stored((id) => send(views, id, null, onBad)).catch(async (error) => {
    if (error.sent?.length) await keep(error);
    throw error;
  }));
});

/** The view that gave the frame with this index. */
export function viewOf(index) {
  return scene.views.find((view) => (index -= view.count) < 0);
}

export const remove = inTurn((view) => replace(scene.views.filter(({ file }) => file !== view.file)));
export const save = inTurn((name) => replace(scene.views, name));
export const clear = inTurn(() => become(null, null, []));
export const open = inTurn((id, name) => become(id, name, []));
export const restore = inTurn(async (kept) => {
  Object.assign(scene, kept);
  if (kept.id) await stored((id) => become(id, scene.name, scene.views));
});
