// Chosen or dropped files as views: { file, depth, camera }. The formats are those of the client.
const MEDIA = /\.(a?png|avif|bmp|gif|hei[cf]|hif|jfif|jpe?g|mpo|p[bgnp]m|tiff?|webp|mp4|m4v|mov|webm|mkv|avi|m2?ts|ts|wmv|flv|mpe?g|3gp|h26[45]|hevc|mjpe?g)$/i;
const natural = (a, b) => {
  const [x, y] = [a, b].map((path) => path.toLowerCase().split(/(\d+(?:\.\d+)?)/));
  const at = x.findIndex((part, index) => part !== y[index]);
  return at < 0 ? -1 : (at % 2 && x[at] - y[at]) || (x[at] < (y[at] ?? "") ? -1 : 1);
};
const stem = (path) => path.split("/").pop().replace(/\.[^.]*$/, "");
const numbers = async (file) => (await file.text()).trim().split(/[\s,]+/).map(Number);
const matrix = async (file) => file && (await numbers(file).then((v) => [0, 4, 8, 12].map((at) => v.slice(at, at + 4))));
const lens = (values) => {
  const side = Math.sqrt(values.length);
  return { fx: values[0], fy: values[side + 1], cx: values[2], cy: values[side + 2] };
};

/** [path, file] for all that was dropped, with folders opened. */
export async function dropped(transfer) {
  async function open(entry) {
    if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...settle) => entry.file(...settle))]];
    const [reader, entries] = [entry.createReader(), []];
    for (let some; (some = await new Promise((...settle) => reader.readEntries(...settle))).length; ) entries.push(...some);
    return (await Promise.all(entries.map(open))).flat();
  }
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  return entries.length ? (await Promise.all(entries.map(open))).flat() : chosen(transfer.files);
}

export const chosen = (files) => [...files].map((file) => [file.webkitRelativePath || file.name, file]);

export async function readViews(entries) {
  entries = entries.filter(([path]) => !/(^|\/)\./.test(path)).sort(([a], [b]) => natural(a, b));
  const root = entries[0]?.[0].split("/")[0];
  const inside = entries.every(([path]) => path.startsWith(`${root}/`));
  const files = new Map(entries.map(([path, file]) => [inside ? path.slice(root.length + 1) : path, file]));
  const under = (folder) => [...files.keys()].filter((path) => path.startsWith(folder) && MEDIA.test(path));
  const format = files.has("transforms.json") ? nerfstudio
    : files.has("rgb.txt") ? tum
    : files.has("intrinsic/intrinsic_color.txt") ? scannet
    : files.has("cameras.json") ? native
    : [...files.keys()].some((path) => path.endsWith(".pose.txt")) ? sevenScenes
    : null;
  if (!format) return plain(files);
  const views = await format(files, under).catch((error) => {
    throw new Error(`The capture cannot be read: ${error.message}`);
  });
  const missing = views.filter((view) => !view.file).length;
  return { views: views.filter((view) => view.file), skipped: missing ? [`${missing} of the capture's frames: the files are missing`] : [] };
}

async function plain(files) {
  const [views, depths, skipped] = [[], [], []];
  for (const [path, file] of files) {
    const head = new Uint8Array(await file.slice(0, 26).arrayBuffer());
    const deepGrey = head[1] === 0x50 && head[24] === 16 && head[25] === 0; // a PNG's header
    if (MEDIA.test(path) || /^(image|video)\//.test(file.type) || !file.name.includes(".")) (deepGrey ? depths : views).push({ file });
    else skipped.push(`${path}: not an image or a video`);
  }
  if (!views.length) return { views: depths, skipped };
  return { views, skipped: [...skipped, ...depths.map(({ file }) => `${file.name}: depth, with no cameras`)] };
}

async function native(files, under) {
  const [cameras, frames, depths] = [JSON.parse(await files.get("cameras.json").text().then(finite)), under("frames/"), under("depth/")];
  const unknown = Object.keys(cameras).find((key) => !["fx", "fy", "cx", "cy", "depth_scale", "camera_to_world"].includes(key));
  if (unknown) throw new Error(`cameras.json has an unknown key, ${unknown}`);
  if (cameras.camera_to_world.length !== frames.length) throw new Error(`${cameras.camera_to_world.length} poses for ${frames.length} frames`);
  const byStem = new Map(depths.map((path) => [stem(path), path]));
  return frames.map((path, index) => ({
    file: files.get(path),
    depth: files.get(byStem.get(stem(path)) ?? (depths.length === frames.length ? depths[index] : "")),
    camera: Object.fromEntries(Object.entries(cameras).map(([name, x]) => [name, Array.isArray(x) ? x[index] : x])),
  }));
}

const finite = (text) => text.replace(/(?<=[[,\s])(-?Infinity|NaN)(?=\s*[,\]])/g, "null");

async function nerfstudio(files) {
  const shared = JSON.parse(await files.get("transforms.json").text().then(finite));
  const find = (path = "") => ["", ".png"].map((end) => files.get(path.replaceAll("\\", "/").replace(/^\.\//, "") + end)).find(Boolean);
  const frames = shared.frames.map((frame) => ({ ...shared, ...frame })).sort((a, b) => natural(a.file_path, b.file_path));
  const views = [];
  for (const frame of frames) {
    const [file, depth] = [find(frame.file_path), find(frame.depth_file_path ?? frame.depth_path)];
    views.push({ file });
    if (!file || !depth || !["OPENCV", "PINHOLE"].includes(frame.camera_model ?? "OPENCV")) continue;
    const { width, height } = await size(file);
    const [across, down] = [width / (frame.w ?? width), height / (frame.h ?? height)];
    const fx = frame.fl_x ?? width / across / 2 / Math.tan(frame.camera_angle_x / 2);
    Object.assign(views.at(-1), { depth, camera: {
      fx: fx * across,
      fy: (frame.fl_y ?? fx) * down,
      cx: (frame.cx ?? width / across / 2) * across - 0.5,
      cy: (frame.cy ?? height / down / 2) * down - 0.5,
      depth_scale: frame.integer_depth_scale,
      camera_to_world: frame.transform_matrix.map(([x, y, z, t]) => [x, -y, -z, t]),
    } });
  }
  return views;
}

async function size(file) {
  const image = await createImageBitmap(file);
  const { width, height } = image;
  image.close();
  return { width, height };
}

async function scannet(files, under) {
  let { fx, fy, cx, cy } = lens(await numbers(files.get("intrinsic/intrinsic_color.txt")));
  const { width, height } = await size(files.get(under("color/")[0]));
  if (Math.abs((2 * cx) / width - 1) > 0.15) { // the exporter resizes frames, but not their intrinsics
    const [across, down] = cx > 480 ? [width / 1296, height / 968] : [width / 640, height / 480];
    [fx, fy, cx, cy] = [fx * across, fy * down, (cx + 0.5) * across - 0.5, (cy + 0.5) * down - 0.5];
  }
  return Promise.all(under("color/").map(async (path) => ({
    file: files.get(path),
    depth: files.get(`depth/${stem(path)}.png`),
    camera: { fx, fy, cx, cy, camera_to_world: await matrix(files.get(`pose/${stem(path)}.txt`)) },
  })));
}

async function statedLens(files, fx, cx, cy) {
  const info = (await files.get("_info.txt")?.text())?.match(/m_calibrationColorIntrinsic =(.*)/)?.[1];
  const file = info ? new Blob([info]) : files.get("camera-intrinsics.txt");
  return file ? lens(await numbers(file)) : { fx, fy: fx, cx, cy };
}

async function sevenScenes(files) {
  const shared = await statedLens(files, 585, 320, 240);
  return Promise.all([...files].filter(([path]) => path.includes(".color.")).map(async ([path, file]) => {
    const beside = (end) => files.get(`${path.split(".color.")[0]}.${end}`);
    return { file, depth: beside("depth.png") ?? beside("depth.pgm"), camera: { ...shared, camera_to_world: await matrix(beside("pose.txt")) } };
  }));
}

async function tum(files) {
  const log = async (name) => ((await files.get(`${name}.txt`)?.text()) ?? "").split("\n")
    .map((line) => line.split("#")[0].trim().split(/[\s,]+/)).filter((row) => row[1]).map(([time, ...rest]) => [+time, rest]);
  const nearest = (rows, time, gap) => rows.reduce((best, [at, rest]) => (Math.abs(at - time) <= best[0] ? [Math.abs(at - time), rest] : best), [gap])[1];
  const [frames, depths, poses] = await Promise.all(["rgb", "depth", "groundtruth"].map(log));
  const shared = { ...(await statedLens(files, 525, 319.5, 239.5)), depth_scale: 1 / 5000 };
  return frames.map(([time, [path]]) => {
    const [tx, ty, tz, x, y, z, w] = (nearest(poses, time, 0.05) ?? []).map(Number);
    const s = 2 / (x * x + y * y + z * z + w * w); // with no pose, NaN marks it as lost
    const pose = [
      [1 - s * (y * y + z * z), s * (x * y - z * w), s * (x * z + y * w), tx],
      [s * (x * y + z * w), 1 - s * (x * x + z * z), s * (y * z - x * w), ty],
      [s * (x * z - y * w), s * (y * z + x * w), 1 - s * (x * x + y * y), tz],
    ];
    return { file: files.get(path), depth: files.get(nearest(depths, time, 0.04)?.[0]), camera: { ...shared, camera_to_world: pose } };
  });
}
