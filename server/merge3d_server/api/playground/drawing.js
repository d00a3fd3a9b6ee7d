const SCALE = 2; // canvas pixels per pixel of the server's picture
const GAP = 10; // between frames
const colour = (index, alpha = 1) => `hsl(${(index * 137.508) % 360} 85% 55% / ${alpha})`;

/** The canvas's measures, and where each frame and token lies on it. */
function grid(merge) {
  const across = merge.picture_columns;
  const cell = (SCALE * merge.picture.width) / (across * merge.columns);
  const [width, height] = [cell * merge.columns, cell * merge.rows];
  const frame = (index) => [(index % across) * (width + GAP), Math.floor(index / across) * (height + GAP)];
  const token = (index) => {
    const [x, y] = frame(Math.floor(index / (merge.rows * merge.columns)));
    return [x + (index % merge.columns) * cell, y + (Math.floor(index / merge.columns) % merge.rows) * cell];
  };
  return { across, cell, width, height, frame, token };
}

export function tokenAt(canvas, merge, event) {
  const { cell, token } = grid(merge);
  const [x, y] = [event.offsetX, event.offsetY].map((v) => (v * canvas.width) / canvas.clientWidth);
  return merge.assignment.findIndex((_, index) => {
    const [left, top] = token(index);
    return x >= left && x < left + cell && y >= top && y < top + cell;
  });
}

/** All groups, or with `chosen` at 0 or more that group alone. */
export function drawMerge(canvas, merge, chosen) {
  const { across, cell, width, height, frame, token } = grid(merge);
  canvas.width = across * (width + GAP) - GAP;
  canvas.height = Math.ceil(merge.frames / across) * (height + GAP) - GAP;
  const pen = canvas.getContext("2d");
  const [w, h] = [width / SCALE, height / SCALE];
  for (let i = 0; i < merge.frames; i++) {
    pen.drawImage(merge.picture, (i % across) * w, Math.floor(i / across) * h, w, h, ...frame(i), width, height);
  }
  if (merge.kept.length === merge.assignment.length) return;
  pen.lineWidth = 4;
  merge.assignment.forEach((group, index) => {
    const [x, y] = token(index);
    const kept = merge.kept[group] === index;
    const dark = group < 0 || (chosen >= 0 && group !== chosen);
    if (dark || (chosen < 0 && !kept)) {
      pen.fillStyle = dark ? "rgb(15 20 30 / 0.7)" : colour(group, 0.38);
      pen.fillRect(x, y, cell, cell);
    } else {
      pen.strokeStyle = kept ? "white" : colour(group);
      pen.strokeRect(x + 2, y + 2, cell - 4, cell - 4);
    }
  });
}

/** Every JSON object in the text that has a nine-number `bbox_3d`, fenced or not. */
export function findBoxes(text) {
  return (text.match(/\{[^{}]*"bbox_3d"[^{}]*\}/g) ?? []).flatMap((source) => {
    try {
      const { bbox_3d: box, label, frame } = JSON.parse(source);
      const name = String(label ?? (frame === undefined ? "object" : `in frame ${frame}`));
      return box.length === 9 && box.every(Number.isFinite) ? [{ box, name }] : [];
    } catch {
      return [];
    }
  });
}

/** A box's eight corners seen from above, as [x, z], with R = Rz(a) Rx(b) Ry(c). */
export function corners([x, , z, width, height, depth, a, b, c]) {
  const turn = (u, v, angle) => [u * Math.cos(angle) - v * Math.sin(angle), u * Math.sin(angle) + v * Math.cos(angle)];
  return [0, 1, 2, 3, 4, 5, 6, 7].map((bits) => {
    let [px, py, pz] = [width, height, depth].map((size, axis) => size * (((bits >> axis) & 1) - 0.5));
    [pz, px] = turn(pz, px, c);
    [py, pz] = turn(py, pz, b);
    [px, py] = turn(px, py, a);
    return [x + px, z + pz];
  });
}

export function drawPlan(canvas, boxes) {
  const pen = canvas.getContext("2d");
  const shapes = boxes.map(({ box }) => corners(box));
  const extent = (axis) => [Math.min, Math.max].map((pick) => pick(0, ...shapes.flat().map((p) => p[axis])));
  const [[left, right], [near, far]] = [extent(0), extent(1)];
  const scale = Math.min(canvas.width / (right - left + 1), canvas.height / (far - near + 1));
  const place = ([x, z]) => [canvas.width / 2 + (x - (left + right) / 2) * scale, canvas.height / 2 - (z - (near + far) / 2) * scale];
  const line = (from, to) => { pen.beginPath(); pen.moveTo(...from); pen.lineTo(...to); pen.stroke(); };
  pen.reset();
  pen.font = "20px system-ui, sans-serif";

  const step = 10 ** Math.max(0, Math.ceil(Math.log10(50 / scale)));
  const [originX, originY] = place([0, 0]);
  [pen.strokeStyle, pen.fillStyle] = ["#d9dee8", "#5b6577"];
  for (let i = -40; i <= 40; i++) {
    const [x, y] = place([i * step, i * step]);
    line([x, 0], [x, canvas.height]);
    line([0, y], [canvas.width, y]);
    pen.fillText(`${i * step}`, x + 4, canvas.height - 6);
    pen.fillText(`${i * step}`, 4, y - 4);
  }
  [pen.lineWidth, pen.strokeStyle, pen.fillStyle, pen.textAlign] = [3, "#1b2230", "#1b2230", "center"];
  for (const side of [-22, 22]) line([originX, originY], [originX + side, originY - 34]);
  pen.fillText("camera", originX, originY + 22);
  shapes.forEach((shape, index) => {
    pen.strokeStyle = colour(index);
    shape.forEach((corner, bits) => [1, 2, 4].forEach((bit) => line(place(corner), place(shape[bits ^ bit]))));
    pen.fillText(boxes[index].name, ...place([boxes[index].box[0], boxes[index].box[2]]));
  });
}
