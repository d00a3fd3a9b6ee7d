// The scene's coloured points as a picture from above, without the ceiling.
import { column, dot, fromAbove, quantile } from "./geometry.js";

const MOST_PIXELS = 2048; // along a side
const RADII = [3, 1]; // of a point, in pixels. The large ones fill the gaps where points are far apart
const STRAYS = 0.002; // of the points, what may lie off each edge
const ABOVE_CAMERAS = 0.5; // metres. Points are left out if they are that far above the cameras,
const ABOVE_FLOOR = 1.9; // and also that far above the floor

/** `left`, `top` and `cell`, the side of a pixel, are in metres. Null if there are no points. */
export function groundPicture({ points, colours, spacing }, { up, frames }) {
  if (!points.length) return null;
  const { flat } = fromAbove(up);
  const heights = points.map((point) => dot(point, up));
  const cameras = frames.filter((frame) => frame.camera_to_world).map((frame) => dot(column(frame.camera_to_world, 3), up));
  const highest = Math.max(quantile(cameras, 0.9) + ABOVE_CAMERAS, quantile(heights, 0.02) + ABOVE_FLOOR);
  const lowestFirst = [...points.keys()].filter((index) => heights[index] < highest).sort((a, b) => heights[a] - heights[b]);
  const places = lowestFirst.map((index) => flat(points[index]));

  const ends = (axis) => [STRAYS, 1 - STRAYS].map((share) => quantile(places.map((place) => place[axis]), share));
  const [left, right] = ends(0);
  const [bottom, top] = ends(1);
  const cell = Math.max(spacing / 2, (right - left) / MOST_PIXELS, (top - bottom) / MOST_PIXELS);
  const image = new OffscreenCanvas(Math.ceil((right - left) / cell) + 1, Math.ceil((top - bottom) / cell) + 1);
  const pen = image.getContext("2d");
  for (const radius of RADII) {
    places.forEach(([x, y], order) => {
      pen.fillStyle = `rgb(${colours[lowestFirst[order]]})`;
      pen.fillRect(Math.round((x - left) / cell) - radius, Math.round((top - y) / cell) - radius, 2 * radius + 1, 2 * radius + 1);
    });
  }
  return { image, left, top, cell, corners: [[left, top], [right, bottom]] };
}
