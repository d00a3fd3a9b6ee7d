// What the page holds through a reload: the files of its scene, its conversation and its settings.
import { session } from "./api.js";

const KEPT_MS = 24 * 3600 * 1000; // a closed tab cannot clear its own
const done = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});
const opening = indexedDB.open("merge3d");
opening.onupgradeneeded = () => opening.result.createObjectStore("tabs").createIndex("time", "time");
const opened = done(opening);
const store = async () => (await opened).transaction("tabs", "readwrite").objectStore("tabs");

export async function remember(name, value) {
  await done((await store()).put({ value, time: Date.now() }, [session, name]));
}

export async function recall(name) {
  const tabs = await store();
  const own = await done(tabs.get([session, name]));
  const old = await done(tabs.index("time").getAllKeys(IDBKeyRange.upperBound(Date.now() - KEPT_MS)));
  for (const key of old) if (key[0] !== session) tabs.delete(key);
  return own?.value;
}
