// Builds the elements of a script's page. Nothing here parses HTML, so a string always stays text.

let lastId = 0;
export const newId = () => `part-${++lastId}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
