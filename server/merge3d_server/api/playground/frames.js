// The list of the scene's frames, with the number that the model knows each keyframe by.
import { call } from "./api.js";
import { $, element, guarded } from "./page.js";
import { showFrame } from "./plan.js";
import { scene } from "./scene.js";

// Thumbnails need the key, so they are fetched, and only once they scroll into view.
const watcher = new IntersectionObserver(async (entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    const response = target.isConnected && (await call(target.dataset.route).catch(() => null));
    if (!response) continue;
    target.onload = () => URL.revokeObjectURL(target.src);
    target.src = URL.createObjectURL(await response.blob());
  }
});

export function drawFrames(keyframes, onRemove) {
  watcher.disconnect();
  $("every").hidden = keyframes.length === scene.frames.length;
  const listed = scene.frames.filter(({ index }) => $("all").checked || keyframes.includes(index));
  $("frames").replaceChildren(...listed.map(({ index, source, time }) => {
    const number = keyframes.indexOf(index);
    const name = time === null ? source : `${source} at ${time.toFixed(1)} s`;
    const image = element("img", { alt: name });
    image.dataset.route = `v1/scenes/${scene.id}/frames/${index}?side=224`;
    watcher.observe(image);
    const choose = ({ currentTarget }) => {
      for (const button of $("frames").querySelectorAll(".open")) button.ariaPressed = button === currentTarget;
      return showFrame(index);
    };
    return element("li", { className: number < 0 ? "unseen" : "" },
      element("button", { className: "open", onclick: guarded(choose) }, image),
      scene.name ? "" : element("button", { className: "remove quiet", ariaLabel: `Remove ${source}`, onclick: guarded(() => onRemove(index)) }, "×"),
      element("span", {}, number < 0 ? name : `${number}: ${name}`));
  }));
}
