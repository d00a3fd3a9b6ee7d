// Boxes and points in three dimensions.
export const dot = (a, b) => a.reduce((sum, x, i) => sum + x * b[i], 0);
const cross = (a, b) => [0, 1, 2].map((i) => a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3]);
export const column = (pose, index) => [0, 1, 2].map((row) => pose[row][index]);
export const distance = (a, b) => Math.hypot(...a.map((x, i) => x - b[i]));

const LENGTHS = { bbox_3d: 9, bbox_2d: 4, point_2d: 2 };

/** Every JSON object in the text that has a whole box or point, fenced or not. */
export function findBoxes(text) {
  const found = [];
  for (const source of text.match(/\{[^{}]*"(bbox_[23]d|point_2d)"[^{}]*\}/g) ?? []) {
    let said;
    try {
      said = JSON.parse(source);
    } catch {
      continue;
    }
    const kind = Object.keys(LENGTHS).find((name) => Array.isArray(said[name]));
    if (!kind || said[kind].length !== LENGTHS[kind] || !said[kind].every(Number.isFinite)) continue;
    const target = { [kind]: said[kind], units: "model" };
    found.push({ name: String(said.label ?? "object"), frame: said.frame ?? 0, target });
  }
  return found;
}

/** A box's eight corners. Its `angles` are the server's own, or those of Qwen3-VL. */
export function corners(box, angles = "ZXY") {
  const [centre, size, [a, b, c]] = [box.slice(0, 3), box.slice(3, 6), box.slice(6)];
  // Axes and angles, in the order in which they act on a point.
  const turns = angles === "ZXY" ? [[1, c], [0, b], [2, a]] : [a, b, c].map((share, axis) => [axis, share * Math.PI]);
  return [0, 1, 2, 3, 4, 5, 6, 7].map((bits) => {
    const point = size.map((side, axis) => side * (((bits >> axis) & 1) - 0.5));
    for (const [axis, angle] of turns) {
      const [first, second] = [(axis + 1) % 3, (axis + 2) % 3];
      const [u, v] = [point[first], point[second]];
      point[first] = u * Math.cos(angle) - v * Math.sin(angle);
      point[second] = u * Math.sin(angle) + v * Math.cos(angle);
    }
    return point.map((offset, axis) => centre[axis] + offset);
  });
}

/** The value below which that share of them lies. */
export function quantile(values, share) {
  return Float64Array.from(values).sort()[Math.round(share * (values.length - 1))];
}

/** The world from above, never mirrored. `flat` gives a point's place to the right and up the page. */
export function fromAbove(up) {
  const start = Math.abs(up[0]) > 0.8 ? [0, 1, 0] : [1, 0, 0];
  const unit = (way) => way.map((x) => x / Math.hypot(...way));
  const ahead = unit(cross(up, start));
  const right = cross(ahead, up);
  const name = (way) => {
    const axis = way.map(Math.abs).indexOf(Math.max(...way.map(Math.abs)));
    return (way[axis] < 0 ? "−" : "") + "xyz"[axis];
  };
  return { flat: (point) => [dot(point, right), dot(point, ahead)], names: [name(right), name(ahead)] };
}
