// One frame, large. In a scene with metres, two clicks measure.
import { call, cutOff, read } from "./api.js";
import { frameRoute } from "./frames.js";
import { distance } from "./geometry.js";
import { $, arrow, guarded, latest } from "./page.js";
import { withScene } from "./scene.js";
import { on, state, update } from "./state.js";

const HINT = "Click two points, in one frame or two, to measure between them.";
const nextSignal = latest();
let shown = null; // { index, image }: the picture arrives a moment after `state.viewed` names it
let cross = null; // where the keyboard points

export function mark(pen, [x, y], style, radius) {
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  Object.assign(pen, { fillStyle: style, strokeStyle: "white", lineWidth: radius / 2.5 });
  pen.fill();
  pen.stroke();
}

function draw() {
  if (!shown) return;
  const { width, height } = shown.image;
  const pen = Object.assign($("view"), { width, height }).getContext("2d");
  const spot = ([x, y], style) => mark(pen, [x * width, y * height], style, width / 80);
  pen.drawImage(shown.image, 0, 0);
  for (const { frame, shares } of state.marks) {
    if (frame === shown.index) spot(shares, "#d62525");
  }
  if (cross) spot(cross, "#2557d6");
}

async function measure(shares) {
  if (!state.scene.metres) return;
  const frame = shown.index;
  const json = { frame, pixel: shares, units: "shares" };
  const { point } = await withScene((id) => read(`v1/scenes/${id}/locate`, { json }), { asShown: true });
  const first = state.marks.length === 1 ? state.marks : [];
  update({ marks: [...first, { frame, shares, point }] });
}

function caption([first, second]) {
  if (second) return `The two points are ${distance(first.point, second.point).toFixed(2)} m apart.`;
  if (first) return `The first point is at ${first.point.map((x) => x.toFixed(2)).join(", ")}. Choose the second.`;
  return state.scene.metres ? HINT : "";
}

on(["viewed"], async ({ viewed }) => {
  const signal = nextSignal();
  if (!viewed) {
    shown = null;
    $("viewer").hidden = true;
    return;
  }
  const response = await withScene(() => call(frameRoute(viewed.index, 1024, viewed.box), { signal }));
  const image = await createImageBitmap(await response.blob().catch(cutOff));
  if (signal.aborted) return;
  shown = { index: viewed.index, image };
  $("viewer").hidden = false;
  draw();
});

on(["overview"], ({ scene, overview, viewed }) => {
  if (scene.metres && !viewed && overview.keyframes.length) update({ viewed: { index: overview.keyframes[0] } });
});

on(["marks", "scene"], ({ marks }) => {
  $("distance").textContent = caption(marks);
  draw();
});

// Two quick clicks are two points here, so the event does not go to `guarded`.
$("view").onclick = ({ offsetX, offsetY, target }) => guarded(() => measure([offsetX / target.clientWidth, offsetY / target.clientHeight]))();
$("view").onkeydown = (event) => {
  const step = arrow(event);
  if (event.key === "Enter") guarded(() => measure(cross ?? [0.5, 0.5]))();
  if (!step) return;
  cross = (cross ?? [0.5, 0.5]).map((at, axis) => Math.min(Math.max(at + step[axis] / 50, 0), 1));
  draw();
};
