// Small helpers for building the page. None of them parses HTML, so a string always stays text.

import { isPlainEnter, make } from "../dom.js";

const SVG = "http://www.w3.org/2000/svg";
const COPIED_MS = 1500;
const NEAR_END_PIXELS = 48;
const REST_PER_WORK = 5;
const LONGEST_REST_MS = 1000;

/** @type {(id: string) => any} */
export const byId = (id) => document.getElementById(id);

/** @param {string} name one of the SVG icons in index.html */
export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS(SVG, tag));
  use.setAttribute("href", `#icon-${name}`);
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.append(use);
  return svg;
}

/** @type {(name: string, label: string, onclick: (event: MouseEvent) => unknown) => HTMLButtonElement} */
export const iconButton = (name, label, onclick) =>
  make("button", { type: "button", className: "icon", ariaLabel: label, title: label, onclick }, icon(name));

/**
 * @param {string} label
 * @param {() => string} text
 * @param {(problem: string) => void} onRefusal
 */
export function copyButton(label, text, onRefusal) {
  const button = iconButton("copy", label, async () => {
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      return onRefusal("The browser refused to copy; select the text and copy it yourself.");
    }
    show("done", "Copied");
    setTimeout(() => show("copy", label), COPIED_MS);
  });
  function show(name, ariaLabel) {
    Object.assign(button, { ariaLabel }).replaceChildren(icon(name));
  }
  return button;
}

/** The second click of a double click would land on the button that the first one brought up. */
function ignoreSecondClick(event) {
  if (event.detail < 2) return;
  event.preventDefault();
  event.stopImmediatePropagation();
}

/** Shows Stop in the place of the button that starts a job. Focus never stays on the hidden one. */
export function swapButtons(start, stop, running, next = running ? stop : start) {
  for (const button of [start, stop]) button.addEventListener("click", ignoreSecondClick, { capture: true });
  const losesFocus = document.activeElement === (running ? start : stop);
  start.hidden = running;
  stop.hidden = !running;
  if (losesFocus) next.focus();
}

const isAtEnd = (scroller, height = scroller.clientHeight) =>
  scroller.scrollHeight - scroller.scrollTop - height < NEAR_END_PIXELS;

/** Makes a change, and follows the end of `scroller` unless the reader has scrolled away from it. */
export function followingEnd(scroller, change) {
  const following = isAtEnd(scroller);
  change();
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

/** Keeps the end in sight when a notice or a phone's keyboard takes some of the room. */
export function followEndOnResize(scroller) {
  let height = scroller.clientHeight;
  new ResizeObserver(() => {
    if (isAtEnd(scroller, height)) scroller.scrollTop = scroller.scrollHeight;
    height = scroller.clientHeight;
  }).observe(scroller);
}

/** Calls `action` soon after it is asked for, but once in `milliseconds` at most, and less often if it is slow. */
export function throttled(action, milliseconds) {
  let timer;
  let took = 0;
  const act = () => {
    timer = undefined;
    const start = performance.now();
    action();
    took = performance.now() - start;
  };
  return () => {
    timer ??= setTimeout(act, Math.max(milliseconds, Math.min(REST_PER_WORK * took, LONGEST_REST_MS)));
  };
}

/** Whether this is a phone or a tablet, whose keyboard is on the screen. */
export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** @type {(event: KeyboardEvent) => boolean} A phone has no Shift+Enter, so its Enter starts a new line. */
export const isSendKey = (event) => isPlainEnter(event) && (event.ctrlKey || event.metaKey || !isTouchScreen());

/** Puts `elements` in `parent`, and leaves alone those already in place, so that they keep focus and selection. */
export function arrange(parent, elements) {
  const wanted = new Set(elements);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const element of elements) {
    if (next === element) next = next.nextSibling;
    else parent.insertBefore(element, next);
  }
}
