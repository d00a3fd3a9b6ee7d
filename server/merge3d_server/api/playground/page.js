export const $ = (id) => document.getElementById(id);
export const colour = (index, alpha = 1) => `hsl(${(index * 137.508) % 360} 85% 50% / ${alpha})`;
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Children that are strings stay text. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** An event handler that shows its failure in words. */
export const guarded = (action) => async (event) => {
  if (event?.type === "submit" || event?.type === "drop") event.preventDefault();
  $("error").hidden = true;
  try {
    await action(event);
  } catch (error) {
    if (error.name === "AbortError") return;
    $("error").firstChild.textContent = error.message;
    $("error").hidden = false;
  }
};

/** Each call gives a new signal, and aborts the last. */
export function latest() {
  let controller;
  return () => {
    controller?.abort();
    return (controller = new AbortController()).signal;
  };
}

/** Columns and rows that an arrow key moves by, or undefined. */
export function arrow(event) {
  const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (step) event.preventDefault();
  return step;
}
