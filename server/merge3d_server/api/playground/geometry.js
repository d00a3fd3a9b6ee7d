const dot = (a, b) => a.reduce((sum, x, i) => sum + x * b[i], 0);
const cross = (a, b) => [0, 1, 2].map((i) => a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3]);
export const column = (pose, index) => [0, 1, 2].map((row) => pose[row][index]);
export const distance = (a, b) => Math.hypot(...a.map((x, i) => x - b[i]));

/** Every JSON object in the text that has a whole `bbox_3d` or `bbox_2d`, fenced or not. */
export function findBoxes(text) {
  return (text.match(/\{[^{}]*"bbox_[23]d"[^{}]*\}/g) ?? []).flatMap((source) => {
    try {
      const { bbox_3d, bbox_2d, label, frame = 0 } = JSON.parse(source);
      const whole = (bbox_3d ?? bbox_2d).length === (bbox_3d ? 9 : 4) && (bbox_3d ?? bbox_2d).every(Number.isFinite);
      return whole ? [{ name: String(label ?? "object"), frame, target: bbox_3d ? { bbox_3d } : { bbox_2d, units: "model" } }] : [];
    } catch {
      return [];
    }
  });
}

/** A box's eight corners, with R = Rz(a) Rx(b) Ry(c). */
export function corners([x, y, z, width, height, depth, a, b, c]) {
  const turn = (u, v, angle) => [u * Math.cos(angle) - v * Math.sin(angle), u * Math.sin(angle) + v * Math.cos(angle)];
  return [0, 1, 2, 3, 4, 5, 6, 7].map((bits) => {
    let [px, py, pz] = [width, height, depth].map((size, axis) => size * (((bits >> axis) & 1) - 0.5));
    [pz, px] = turn(pz, px, c);
    [py, pz] = turn(py, pz, b);
    [px, py] = turn(px, py, a);
    return [x + px, y + py, z + pz];
  });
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
