// Chosen or dropped files as uploads. Each is a list of [path, file], which the server reads.
const WHOLE = /\.(zip|r3d|bag|mcap|db3|gif|mp4|m4v|mov|webm|mkv|avi|m2?ts|ts|wmv|flv|mpe?g|3gp|h26[45]|hevc|mjpe?g)$/i;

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

/** Each folder is one upload, and so is each video, zip or bag. The other files are one together. */
export function uploads(entries) {
  const groups = new Map();
  const taken = new Set();
  for (const [given, file] of entries) {
    let path = given; // two photos from different places may share a name
    for (let copy = 2; taken.has(path); copy++) path = given.replace(/(\.[^./]*)?$/, ` (${copy})$1`);
    taken.add(path);
    const key = path.includes("/") ? path.split("/")[0] : WHOLE.test(path) ? `/${path}` : "/";
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push([path, file]);
  }
  return [...groups.values()];
}

/** A browser reports a file that it cannot read as it does a lost connection. This tells them apart. */
export async function checkReadable(files) {
  for (const [path, file] of files) {
    await file.slice(0, 1).arrayBuffer().catch(() => {
      throw new Error(`${path} cannot be read: it has been moved, changed or deleted. Choose it again.`);
    });
  }
}
