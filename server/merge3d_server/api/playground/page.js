// Small helpers for the document.
export const $ = (id) => document.getElementById(id);
export const colour = (index, alpha = 1) => `hsl(${(index * 137.508) % 360} 85% 50% / ${alpha})`;
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const random = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Children that are strings stay text. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function showError(error) {
  if (error.name === "AbortError") return;
  $("error").firstChild.textContent = error.message;
  $("error").hidden = false;
}

/** A handler of something that the user did. It shows its failure, and takes a double click as one. */
export const guarded = (action) => async (event) => {
  if (event?.type === "submit" || event?.type === "drop") event.preventDefault();
  if (event?.type === "click" && event.detail > 1) return;
  $("error").hidden = true;
  try {
    await action(event);
  } catch (error) {
    showError(error);
  }
};

/** Each call gives a new signal, and aborts the last. */
export function latest() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}

/** Columns and rows that an arrow key moves by, or undefined. */
export function arrow(event) {
  const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (step) event.preventDefault();
  return step;
}
