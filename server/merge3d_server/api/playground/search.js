// Type a thing, and see its objects and the frames that match it.
import { read } from "./api.js";
import { pictureOf } from "./frames.js";
import { $, counted, guarded, latest } from "./page.js";
import { withScene } from "./scene.js";
import { on, state, update } from "./state.js";

const MATCHES = 6;
const nextSignal = latest();

async function find(query) {
  const signal = nextSignal();
  update({ found: { query } });
  const search = async (id) => {
    const { edition } = state.scene;
    const ask = async (route, more) => (await read(`v1/scenes/${id}/${route}?${new URLSearchParams({ query, ...more })}`, { signal })).data;
    const frames = await ask("search", { limit: MATCHES });
    if (edition === state.scene.edition) update({ found: { query, frames } });
    const objects = state.limits.detector_model ? await ask("objects") : null;
    if (edition !== state.scene.edition) return;
    const boxes = (objects ?? []).map((object, place) => ({ name: titleOf(object, place, objects), box: object.bbox_3d }));
    const viewed = objects?.length ? { index: objects[0].frame, box: objects[0].bbox_2d } : state.viewed;
    update({ found: { query, frames, objects }, boxes: boxes.filter(({ box }) => box), viewed });
  };
  try {
    await withScene(search);
  } catch (error) {
    if (!signal.aborted) update({ found: null });
    throw error;
  }
}

const titleOf = ({ label }, place, all) => (all.length > 1 ? `${label} ${place + 1}` : label);

function drawObject(object, place, all) {
  const size = object.size ? `: ${object.size.map((side) => side.toFixed(2)).join(" × ")} m` : "";
  return pictureOf(object.frame, { box: object.bbox_2d, caption: titleOf(object, place, all) + size });
}

function summary({ query, objects }) {
  if (objects === undefined) return state.progress ? "Waiting for the index…" : "Looking…";
  if (objects === null) return "";
  return objects.length ? `${counted(objects.length, "object")} found.` : `No ${query} was found.`;
}

on(["found"], ({ found }) => {
  $("result").textContent = found ? summary(found) : "";
  $("objects").replaceChildren(...(found?.objects ?? []).map(drawObject));
  $("alike").textContent = found?.frames ? "The frames that look most like it:" : "";
  $("matches").replaceChildren(...(found?.frames ?? []).map(({ index }) => pictureOf(index)));
});

on(["scene", "limits"], ({ scene, limits }) => {
  $("search").hidden = !scene.id || !limits?.index_model;
});

$("find").onsubmit = guarded(() => $("query").value.trim() && find($("query").value.trim()));
