// What a tab keeps through a reload, in the browser's database.
import { random } from "./page.js";

const KEPT_MS = 24 * 3600 * 1000; // a closed tab cannot clear its own

// A duplicated tab starts with a copy of its original's sessionStorage, which then says "open".
const inherited = sessionStorage.session;
export const isDuplicate = sessionStorage.open === "yes";
// A balancer hashes this, so that every request of the tab reaches the replica with its scene.
export const session = inherited && !isDuplicate ? inherited : random();
sessionStorage.session = session;
sessionStorage.open = "yes";
addEventListener("pagehide", () => { sessionStorage.open = "no"; });
addEventListener("pageshow", () => { sessionStorage.open = "yes"; });

const done = (request) => new Promise((resolve, reject) => {
  request.onsuccess = request.oncomplete = () => resolve(request.result);
  request.onerror = request.onabort = () => reject(request.error);
});
let database = null;

async function openDatabase() {
  const opening = indexedDB.open("merge3d", 2);
  opening.onupgradeneeded = () => opening.result.createObjectStore("work");
  database = await done(opening);
}

/** All of these values are written, or none. */
export async function remember(values) {
  const transaction = database.transaction("work", "readwrite");
  const work = transaction.objectStore("work");
  for (const [name, value] of Object.entries(values)) work.put(value, [session, name]);
  work.put(Date.now(), [session, "time"]);
  transaction.commit();
  await done(transaction);
}

/** What this tab held, or the one that it duplicates. Call this before `remember`. */
export async function recall(names) {
  await openDatabase();
  const work = database.transaction("work", "readwrite").objectStore("work");
  const values = {};
  for (const name of inherited ? names : []) {
    const value = await done(work.get([inherited, name]));
    if (value !== undefined) values[name] = value;
  }
  for (const [tab, name] of await done(work.getAllKeys())) {
    if (name !== "time" || tab === inherited) continue;
    const time = await done(work.get([tab, name]));
    if (time < Date.now() - KEPT_MS) work.delete(IDBKeyRange.bound([tab], [tab, []]));
  }
  return values;
}
