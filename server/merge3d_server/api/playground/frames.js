// Pictures of the scene's frames, and their list, with the number that the model knows each keyframe by.
import { call } from "./api.js";
import { $, element, guarded } from "./page.js";
import { remove } from "./scene.js";
import { on, state, update } from "./state.js";

const thumbnails = new Map(); // a promise of an address for each route, in one revision of the scene
let thumbnailsOf = null;

/** With a `box` in the frame's pixels, the server outlines it. */
export function frameRoute(index, side, box) {
  const outline = (box ?? []).map((value) => `&box=${value}`).join("");
  return `v1/scenes/${state.scene.id}/frames/${index}?side=${side}${outline}`;
}

function thumbnail(route) {
  if (thumbnailsOf !== state.scene.revision) {
    for (const address of thumbnails.values()) address.then(URL.revokeObjectURL);
    thumbnails.clear();
    thumbnailsOf = state.scene.revision;
  }
  if (!thumbnails.has(route)) {
    const blob = call(route).then((response) => response.blob());
    thumbnails.set(route, blob.then(URL.createObjectURL, () => void thumbnails.delete(route)));
  }
  return thumbnails.get(route);
}

// Thumbnails need the key, so they are fetched, and only once they scroll into view.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting || !target.isConnected) watcher.unobserve(target);
    if (!isIntersecting || !target.isConnected) continue;
    thumbnail(target.dataset.route).then((address) => { if (address) target.src = address; });
  }
});

function nameOf(index) {
  const { source, time } = state.scene.frames[index];
  return time === null ? source : `${source} at ${time.toFixed(1)} s`;
}

/** An item of a list. A click shows the frame in the viewer. */
export function pictureOf(index, { box, caption = nameOf(index) } = {}) {
  const image = element("img", { alt: nameOf(index) });
  image.dataset.route = frameRoute(index, 224, box);
  watcher.observe(image);
  const button = element("button", { className: "open", onclick: guarded(() => update({ viewed: { index, box } })) }, image);
  button.dataset.index = index;
  button.ariaPressed = index === state.viewed?.index;
  return element("li", {}, button, element("span", {}, caption));
}

function drawFrames({ scene, overview: { keyframes } }) {
  const { frames, name, edition } = scene;
  $("every").hidden = !frames.length || keyframes.length === frames.length;
  const listed = frames.filter(({ index }) => $("all").checked || keyframes.includes(index));
  $("frames").replaceChildren(...listed.map(({ index }) => {
    const number = keyframes.indexOf(index);
    const own = nameOf(index);
    const item = pictureOf(index, { caption: number < 0 ? own : `${number}: ${own}` });
    const isWanted = () => !name || confirm(`Remove ${own} from the saved scene “${name}”, for everyone? This cannot be undone.`);
    const onclick = guarded(() => isWanted() && remove(index, edition));
    item.append(element("button", { className: "remove quiet", ariaLabel: `Remove ${own}`, onclick }, "×"));
    item.className = number < 0 ? "unseen" : "";
    return item;
  }));
}

on(["overview"], drawFrames);
$("all").onchange = guarded(() => drawFrames(state));

on(["viewed"], ({ viewed }) => {
  for (const button of document.querySelectorAll(".pictures .open")) button.ariaPressed = Number(button.dataset.index) === viewed?.index;
});
