// Cameras, boxes and measured points on one plan, and the frame in which points are chosen.
import { call, read } from "./api.js";
import { column, corners, distance, findBoxes, fromAbove } from "./geometry.js";
import { $, arrow, colour, guarded, latest } from "./page.js";
import { scene, withScene } from "./scene.js";

const ORIGIN = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]];
const HINT = "Click two points, in one frame or two, to measure between them.";
const nextSignal = latest();
const locate = (json) => withScene((id) => read(`v1/scenes/${id}/locate`, { json }));
const isMeasured = () => scene.metres;
let [keyframes, boxes, points, viewed, cross] = [[], [], [], null, null];

export function resetPlan() {
  [boxes, points, viewed] = [[], [], null];
  $("viewer").hidden = true;
  $("distance").textContent = HINT;
}

export function showKeyframes(indices) {
  keyframes = indices;
  drawPlan();
}

/** The boxes of an answer about the frames `seen`. With no poses, only one camera's share a plan. */
export async function showBoxes(text, seen) {
  const found = findBoxes(text).filter(({ frame }) => frame in seen);
  if (isMeasured()) {
    const placed = await Promise.allSettled(found.map(async ({ name, frame, target }) => ({ name, box: (await locate({ frame: seen[frame], ...target })).bbox_3d })));
    boxes = placed.flatMap(({ value }) => value ?? []);
  } else {
    boxes = found.filter(({ frame, target }) => target.bbox_3d && frame === found[0].frame).map(({ name, target }) => ({ name, box: target.bbox_3d }));
  }
  drawPlan();
}

export async function showFrame(index) {
  if (!isMeasured()) return;
  const signal = nextSignal();
  const response = await withScene((id) => call(`v1/scenes/${id}/frames/${index}?side=1024`, { signal }));
  viewed = { index, image: await createImageBitmap(await response.blob()) };
  $("viewer").hidden = false;
  drawFrame();
}

async function measure(shares) {
  const frame = viewed.index;
  const { point } = await locate({ frame, pixel: shares, units: "shares" });
  points = [...(points.length === 1 ? points : []), { frame, shares, point }];
  $("distance").textContent = points[1]
    ? `The two points are ${distance(points[0].point, point).toFixed(2)} m apart.`
    : `The first point is at ${point.map((x) => x.toFixed(2)).join(", ")}. Choose the second.`;
  drawFrame();
  drawPlan();
}

function mark(pen, [x, y], style) {
  pen.beginPath();
  pen.arc(x, y, 7, 0, 2 * Math.PI);
  [pen.fillStyle, pen.strokeStyle, pen.lineWidth] = [style, "white", 3];
  pen.fill();
  pen.stroke();
}

function drawFrame() {
  const { width, height } = viewed.image;
  const pen = Object.assign($("view"), { width, height }).getContext("2d");
  pen.drawImage(viewed.image, 0, 0);
  for (const { shares: [x, y] } of points.filter(({ frame }) => frame === viewed.index)) mark(pen, [x * width, y * height], "#d62525");
  if (cross) mark(pen, [cross[0] * width, cross[1] * height], "#2557d6");
}

function drawPlan() {
  if (($("world").hidden = !isMeasured() && !boxes.length)) return;
  const poses = isMeasured() ? scene.frames.map((frame) => frame.camera_to_world) : [ORIGIN];
  const { flat, names } = fromAbove(isMeasured() ? scene.up : [0, -1, 0]);
  $("axes").textContent = `metres, ${isMeasured() ? "in the world" : "from the camera"}: ${names[0]} to the right, ${names[1]} up the page`;
  const path = poses.filter(Boolean).map((pose) => flat(column(pose, 3)));
  const shapes = boxes.map(({ box }) => corners(box).map(flat));
  const spots = points.map(({ point }) => flat(point));
  const [[left, right], [near, far]] = [0, 1].map((axis) => [Math.min, Math.max].map((pick) => pick(...[...path, ...shapes.flat(), ...spots].map((at) => at[axis]))));

  const { width, height } = $("plan");
  const pen = $("plan").getContext("2d");
  const scale = 0.85 * Math.min(width / (right - left + 1), height / (far - near + 1));
  const place = ([x, y]) => [width / 2 + (x - (left + right) / 2) * scale, height / 2 - (y - (near + far) / 2) * scale];
  const line = (style, thickness, ...stops) => {
    [pen.strokeStyle, pen.lineWidth] = [style, thickness];
    pen.beginPath();
    for (const stop of stops) pen.lineTo(...stop);
    pen.stroke();
  };
  pen.reset();
  [pen.font, pen.fillStyle] = ["20px system-ui, sans-serif", "#5b6577"];
  const step = 10 ** Math.max(0, Math.ceil(Math.log10(50 / scale)));
  for (let i = -30; i <= 30; i++) {
    const values = [left, near].map((start) => (Math.round(start / step) + i) * step);
    const [x, y] = place(values);
    line("#d9dee8", 1, [x, 0], [x, height]);
    line("#d9dee8", 1, [0, y], [width, y]);
    pen.fillText(values[0], x + 4, height - 6);
    pen.fillText(values[1], 4, y - 4);
  }
  [pen.fillStyle, pen.textAlign] = ["#1b2230", "center"];
  line("#9aa4b5", 2, ...path.map(place));
  (isMeasured() ? keyframes : [0]).forEach((index, number) => {
    if (!poses[index]) return;
    const [[x, y], [dx, dy]] = [place(flat(column(poses[index], 3))), flat(column(poses[index], 2))];
    const ray = (turn, length) => [x + length * Math.cos(Math.atan2(dy, dx) + turn), y - length * Math.sin(Math.atan2(dy, dx) + turn)];
    line("#2557d6", 3, ray(-0.45, 34), [x, y], ray(0.45, 34));
    pen.fillText(isMeasured() ? number : "camera", ...ray(Math.PI, 18));
  });
  shapes.forEach((shape, index) => {
    shape.forEach((corner, bits) => [1, 2, 4].forEach((bit) => line(colour(index + 1), 3, place(corner), place(shape[bits ^ bit]))));
    pen.fillText(boxes[index].name, ...place(flat(boxes[index].box.slice(0, 3))));
  });
  line("#d62525", 3, ...spots.map(place));
  for (const spot of spots) mark(pen, place(spot), "#d62525");
}

$("view").onclick = guarded(({ offsetX, offsetY, target }) => measure([offsetX / target.clientWidth, offsetY / target.clientHeight]));
$("view").onkeydown = (event) => {
  const step = arrow(event);
  if (event.key === "Enter") guarded(() => measure(cross ?? [0.5, 0.5]))();
  if (!step) return;
  cross = (cross ?? [0.5, 0.5]).map((at, axis) => Math.min(Math.max(at + step[axis] / 50, 0), 1));
  drawFrame();
};
