// The one owner of what the page knows. Actions call `update`, and views draw when `on` tells them.
import { isDuplicate, recall, remember } from "./memory.js";
import { random, showError } from "./page.js";

export const NO_SCENE = {
  id: null, // on the server
  name: null, // if it is saved
  steps: [], // that make an unsaved scene again: each { files } or { removed }
  edition: null, // changes when its frames do
  revision: null, // the server's, which `frames` and the rest describe; null while they are behind
  frames: [],
  metres: false,
  reason: null,
  up: null,
};

export const state = {
  // The user's work, which outlasts a reload.
  scene: NO_SCENE,
  pending: [], // uploads that the server has yet to take: each { files, key }
  turns: [], // each { question, edition, replies }; a second reply is the uncompressed one
  settings: {},
  // What the server has said.
  limits: null,
  saved: [],
  overview: { keyframes: [], focus: 0 },
  progress: null, // of the index: { done, total }
  // What is going on, and what is being looked at.
  status: null, // a change of the scene that is under way
  notes: [],
  undo: null, // the scene before a frame was removed, and that frame's name
  running: null, // the answer that is being written: { reply, controller }
  found: null, // { query, objects, frames }
  viewed: null, // { index, box }
  marks: [], // measured points: each { frame, shares, point }
  boxes: [], // on the plan: each { name, box }
};

const KEPT = ["scene", "pending", "turns", "settings"];
const views = [];
let canKeep = true;

/** Draw now, and whenever one of these parts has changed. */
export function on(parts, draw) {
  const safely = async () => draw(state);
  const view = () => safely().catch(showError);
  views.push({ parts, view });
  queueMicrotask(view);
}

export function update(changes) {
  if (changes.scene && changes.scene.edition !== state.scene.edition) {
    changes = { undo: null, found: null, viewed: null, marks: [], boxes: [], ...changes };
  }
  Object.assign(state, changes);
  keep(KEPT.filter((part) => part in changes));
  for (const { parts, view } of views) {
    if (parts.some((part) => part in changes)) view();
  }
}

/** Write these parts to the browser's database. */
export function keep(parts) {
  if (!parts.length || !canKeep) return;
  const values = { ...state, scene: { ...state.scene, frames: [] } };
  remember(Object.fromEntries(parts.map((part) => [part, values[part]]))).catch(cannotKeep);
}

function cannotKeep(error) {
  showError(new Error(`The browser cannot keep your work through a reload: ${error?.message}`));
}

// Nothing can change the state before this has ended, since every action imports it.
try {
  Object.assign(state, await recall(KEPT));
} catch (error) {
  canKeep = false;
  cannotKeep(error);
}
for (const reply of state.turns.flatMap((turn) => turn.replies)) {
  if (reply.end === "waiting" || reply.end === "writing") reply.end = "stopped";
}
if (isDuplicate) {
  // It gets an unsaved scene of its own on the server, and leaves uploads into a saved one alone.
  const isSaved = Boolean(state.scene.name);
  if (!isSaved) state.scene = { ...state.scene, id: null };
  state.pending = isSaved ? [] : state.pending.map(({ files }) => ({ files, key: random() }));
  keep(KEPT);
}
