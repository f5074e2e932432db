// What the chat and a script's form share of the DOM. Nothing here parses HTML, so a string always stays text.

/**
 * @param {string} tag
 * @param {object} properties
 * @param {(Node | string)[]} children
 * @returns {any}
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @type {(event: KeyboardEvent) => boolean} Safari ends a composition before its last key, which has this code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** @param {KeyboardEvent} event */
export const isPlainEnter = (event) => event.key === "Enter" && !event.shiftKey && !isComposing(event);

/** @type {(blob: Blob) => Promise<string>} */
export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    Object.assign(reader, { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });
}

/** Makes a textarea as tall as its text, which CSS's `field-sizing` does not do in every browser. */
export function fitToText(box) {
  // The parent keeps its height while the box is measured, or what is around it would scroll.
  const { style } = box.parentElement;
  style.minHeight = `${box.parentElement.offsetHeight}px`;
  box.style.height = "";
  if (box.value && box.scrollHeight) box.style.height = `${box.scrollHeight + 2 * box.clientTop}px`;
  style.minHeight = "";
}
