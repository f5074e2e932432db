// Delivers warnings: problems that do not stop the page.

const listeners = [];
let lastListener = console.warn;

/** @param {(text: string) => void} listener called with each warning in this thread */
export function onWarning(listener) {
  listeners.push(listener);
}

/** Sets where warnings go when no page listens. A notebook shows Python's log, but not the browser's console. */
export function setLastListener(listener) {
  lastListener = listener;
}

export function warn(text) {
  for (const listener of listeners.length ? listeners : [lastListener]) listener(text);
}
