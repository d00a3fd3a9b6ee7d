// The place from above: its points, the cameras, boxes and measured points.
import { read } from "./api.js";
import { column, corners, fromAbove } from "./geometry.js";
import { groundPicture } from "./ground.js";
import { $, arrow, colour, latest } from "./page.js";
import { on, state } from "./state.js";
import { mark } from "./viewer.js";

const ORIGIN = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]];
const ZOOM_STEP = 1.4;
const KEY_STEP = 40; // pixels
const FONT_SIZE = 13;
const canvas = $("plan");
const nextSignal = latest();
let ground = null;
let groundOf = null; // the edition that it shows
let view = null; // { centre, scale }, in metres and pixels a metre
let isMoved = false; // by the user. Otherwise the view fits all that there is

/** Everything on the plan, in metres to the right and up the page. */
function contents() {
  const { scene, boxes, marks, limits } = state;
  const { flat, names } = fromAbove(scene.metres ? scene.up : [0, -1, 0]);
  const poses = scene.metres ? scene.frames.map((frame) => frame.camera_to_world) : [ORIGIN];
  const cameras = poses.map((pose) => pose && { at: flat(column(pose, 3)), way: flat(column(pose, 2)) });
  const angles = scene.metres ? undefined : limits?.box_angles;
  const shapes = boxes.map(({ name, box }) => ({ name, at: flat(box.slice(0, 3)), corners: corners(box, angles).map(flat) }));
  const path = cameras.filter(Boolean).map(({ at }) => at);
  return { names, cameras, path, shapes, spots: marks.map(({ point }) => flat(point)) };
}

function fitted({ path, shapes, spots }, width, height) {
  const all = [...path, ...spots, ...shapes.flatMap((shape) => shape.corners), ...(ground?.corners ?? [])];
  const [low, high] = [Math.min, Math.max].map((pick) => [0, 1].map((axis) => pick(...all.map((at) => at[axis]))));
  const scale = 0.92 * Math.min(width / (high[0] - low[0] + 1), height / (high[1] - low[1] + 1));
  return { centre: [(low[0] + high[0]) / 2, (low[1] + high[1]) / 2], scale };
}

function draw() {
  const { scene, boxes, viewed, overview } = state;
  const hasPlan = (scene.metres && scene.frames.length > 0) || boxes.length > 0;
  $("world").hidden = !hasPlan && !viewed;
  $("map").hidden = !hasPlan;
  $("axes").textContent = "needs depth and poses";
  if (!hasPlan) return;
  const all = contents();
  $("axes").textContent = `metres, ${scene.metres ? "in the world" : "from the camera"}: ${all.names[0]} to the right, ${all.names[1]} up the page`;

  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  if (!isMoved) view = fitted(all, width, height);
  const { centre, scale } = view;
  const place = ([x, y]) => [width / 2 + (x - centre[0]) * scale, height / 2 - (y - centre[1]) * scale];
  const label = labeller(pen);

  if (ground) {
    const { image, left, top, cell } = ground;
    pen.drawImage(image, ...place([left, top]), image.width * cell * scale, image.height * cell * scale);
  }
  line(pen, "#5b6577", 1, all.path.map(place));
  const numbered = scene.metres ? overview.keyframes : [0];
  const seen = numbered.map((index) => all.cameras[index]);
  const current = scene.metres && all.cameras[viewed?.index];
  for (const camera of seen.filter(Boolean)) wedge(pen, place(camera.at), camera.way, 16, "#2557d6");
  if (current) wedge(pen, place(current.at), current.way, 36, "#f07800");
  all.shapes.forEach((shape, index) => {
    const ends = shape.corners.map(place);
    ends.forEach((end, bits) => [1, 2, 4].forEach((bit) => line(pen, colour(index + 1), 2.5, [end, ends[bits ^ bit]])));
  });
  line(pen, "#d62525", 2, all.spots.map(place));
  for (const spot of all.spots) mark(pen, place(spot), "#d62525", 5);

  drawScale(pen, scale, height, label);
  for (const { name, at } of all.shapes) label(name, place(at));
  seen.forEach((camera, number) => camera && label(scene.metres ? number : "camera", place(camera.at)));
}

function line(pen, style, thickness, stops) {
  Object.assign(pen, { strokeStyle: style, lineWidth: thickness });
  pen.beginPath();
  for (const stop of stops) pen.lineTo(...stop);
  pen.stroke();
}

/** A camera, and which way it looks. */
function wedge(pen, [x, y], way, length, style) {
  const ahead = Math.atan2(-way[1], way[0]);
  pen.beginPath();
  pen.moveTo(x, y);
  pen.arc(x, y, length, ahead - 0.45, ahead + 0.45);
  pen.closePath();
  Object.assign(pen, { fillStyle: style, strokeStyle: "white", lineWidth: 1.5 });
  pen.fill();
  pen.stroke();
}

/** Writes a text at a place, or else just below or above it, or not at all: never over another. */
function labeller(pen) {
  const taken = [];
  return (text, [x, y]) => {
    Object.assign(pen, { font: `600 ${FONT_SIZE}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });
    Object.assign(pen, { fillStyle: "#1b2230", strokeStyle: "white", lineWidth: 4, lineJoin: "round" });
    const half = pen.measureText(text).width / 2 + 2;
    const isFree = (row) => taken.every((other) => Math.abs(other.x - x) > other.half + half || Math.abs(other.row - row) > FONT_SIZE);
    const row = [y, y + FONT_SIZE + 2, y - FONT_SIZE - 2].find(isFree);
    if (row === undefined) return;
    taken.push({ x, row, half });
    pen.strokeText(text, x, row);
    pen.fillText(text, x, row);
  };
}

function drawScale(pen, scale, height, label) {
  const power = 10 ** Math.floor(Math.log10(120 / scale));
  const metres = [5, 2, 1].map((digit) => digit * power).find((length) => length * scale <= 120) ?? power;
  const [left, right, y] = [14, 14 + metres * scale, height - 14];
  const stops = [[left, y - 5], [left, y], [right, y], [right, y - 5]];
  line(pen, "white", 5, stops);
  line(pen, "#1b2230", 2, stops);
  label(`${Number(metres.toPrecision(1))} m`, [(left + right) / 2, y - 12]);
}

/** By pixels. */
function pan(right, down) {
  const { centre, scale } = view;
  view = { centre: [centre[0] + right / scale, centre[1] - down / scale], scale };
  isMoved = true;
}

/** The place that is so many pixels from the middle stays where it is. */
function zoom(factor, right = 0, down = 0) {
  pan(right, down);
  view.scale = Math.min(Math.max(view.scale * factor, 0.01), 5000);
  pan(-right, -down);
  draw();
}

on(["scene"], async ({ scene }) => {
  if (groundOf === scene.edition) return;
  const signal = nextSignal();
  ground = groundOf = null;
  isMoved = false;
  if (!scene.metres || !scene.revision || !scene.frames.length) return;
  const points = await read(`v1/scenes/${scene.id}/points`, { signal });
  ground = groundPicture(points, scene);
  groundOf = scene.edition;
  draw();
});
on(["scene", "overview", "viewed", "boxes", "marks"], draw);
new ResizeObserver(() => requestAnimationFrame(draw)).observe(canvas);

let grip = null; // where the pointer that drags the plan was last
canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  grip = event;
};
canvas.onpointermove = (event) => {
  if (grip?.pointerId !== event.pointerId) return;
  pan(grip.clientX - event.clientX, grip.clientY - event.clientY);
  grip = event;
  draw();
};
canvas.onlostpointercapture = () => { grip = null; };
canvas.onwheel = (event) => {
  event.preventDefault();
  zoom(ZOOM_STEP ** (-Math.sign(event.deltaY) / 2), event.offsetX - canvas.clientWidth / 2, event.offsetY - canvas.clientHeight / 2);
};
canvas.onkeydown = (event) => {
  const step = arrow(event);
  if (step) pan(step[0] * KEY_STEP, step[1] * KEY_STEP);
  const factor = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP }[event.key];
  if (step || factor) zoom(factor ?? 1);
};
$("closer").onclick = () => zoom(ZOOM_STEP);
$("further").onclick = () => zoom(1 / ZOOM_STEP);
$("fit").onclick = () => {
  isMoved = false;
  draw();
};
