// The frames as the model sees them, with each group of merged tokens in its own colour.
import { call, read } from "./api.js";
import { $, arrow, colour, counted, latest } from "./page.js";
import { withScene } from "./scene.js";
import { sceneOptions } from "./settings.js";
import { on } from "./state.js";

const SCALE = 2; // canvas pixels per pixel of the server's picture
const GAP = 10; // between frames
const HINT = "Kept tokens are outlined; the others take the colour of the token they joined. Point at one, tap it or use the arrow keys to follow its group.";
const canvas = $("merge");
const nextSignal = latest();
let shown = null; // the merge, its picture, and where each token lies
let token = -1;

// The overview is asked for anew whenever the scene or an option has changed.
on(["overview"], async ({ overview }) => {
  const signal = nextSignal();
  const options = sceneOptions();
  $("tokens").hidden = !overview.keyframes.length || Boolean(overview.isStandIn);
  if ($("tokens").hidden) return;
  canvas.classList.add("stale");
  $("counts").textContent = "waiting for the server…";
  try {
    shown = await withScene(async (id) => {
      const route = `v1/scenes/${id}/merge`;
      const plain = await call(`${route}.png?${new URLSearchParams({ ...options, retention: 1 })}`, { signal });
      const picture = await createImageBitmap(await plain.blob());
      return laidOut(await read(`${route}?${new URLSearchParams(options)}`, { signal }), picture);
    });
  } catch (error) {
    if (!signal.aborted) $("counts").textContent = "not available";
    throw error;
  }
  $("counts").textContent = `${shown.assignment.length} → ${shown.kept.length} visual tokens`;
  canvas.classList.remove("stale");
  follow(-1);
});

function laidOut(merge, picture) {
  const across = merge.picture_columns;
  const cell = (SCALE * picture.width) / (across * merge.columns);
  const [width, height] = [cell * merge.columns, cell * merge.rows];
  const corners = merge.grids.map((_, frame) => [(frame % across) * (width + GAP), Math.floor(frame / across) * (height + GAP)]);
  const places = merge.grids.flatMap(([rows, columns], frame) => Array.from({ length: rows * columns }, (_, own) => ({
    x: corners[frame][0] + (own % columns) * cell,
    y: corners[frame][1] + Math.floor(own / columns) * cell,
    frame,
  })));
  return { ...merge, picture, across, cell, width, height, corners, places };
}

function follow(index) {
  if (!shown) return;
  const group = shown.assignment[(token = index)] ?? -1;
  draw(group);
  const members = shown.places.filter((_, other) => shown.assignment[other] === group);
  $("group").textContent = shown.kept.length === shown.places.length ? "Nothing is merged."
    : group < 0 ? HINT
    : `This group holds ${counted(members.length, "token")} from ${counted(new Set(members.map(({ frame }) => frame)).size, "view")}.`;
}

/** All groups, or with `chosen` at 0 or more that group alone. */
function draw(chosen) {
  const { across, cell, width, height, corners, places, picture, assignment, kept } = shown;
  canvas.width = across * (width + GAP) - GAP;
  canvas.height = corners.at(-1)[1] + height;
  const pen = canvas.getContext("2d");
  const [w, h] = [width / SCALE, height / SCALE];
  corners.forEach((corner, i) => pen.drawImage(picture, (i % across) * w, Math.floor(i / across) * h, w, h, ...corner, width, height));
  if (kept.length === places.length) return;
  pen.lineWidth = 4;
  places.forEach(({ x, y }, index) => {
    const group = assignment[index];
    const dark = group < 0 || (chosen >= 0 && group !== chosen);
    if (dark || (chosen < 0 && kept[group] !== index)) {
      pen.fillStyle = dark ? "rgb(15 20 30 / 0.7)" : colour(group, 0.38);
      pen.fillRect(x, y, cell, cell);
    } else {
      pen.strokeStyle = kept[group] === index ? "white" : colour(group);
      pen.strokeRect(x + 2, y + 2, cell - 4, cell - 4);
    }
  });
}

canvas.onpointermove = canvas.onpointerdown = (event) => {
  const [u, v] = [event.offsetX, event.offsetY].map((at) => (at * canvas.width) / canvas.clientWidth);
  follow(shown?.places.findIndex(({ x, y }) => u >= x && u < x + shown.cell && v >= y && v < y + shown.cell));
};
canvas.onpointerleave = (event) => { if (event.pointerType === "mouse") follow(-1); };
canvas.onkeydown = (event) => {
  const step = arrow(event);
  if (event.key === "Escape") follow(-1);
  if (!step || !shown) return;
  const columns = shown.grids[shown.places[Math.max(token, 0)].frame][1];
  follow(token < 0 ? 0 : Math.min(Math.max(token + step[0] + step[1] * columns, 0), shown.places.length - 1));
};
