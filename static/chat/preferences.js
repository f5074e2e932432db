// Small choices that the browser remembers. The page works without them, as it must where storage is blocked.

const PREFIX = "pyweb.preference.";
const thisVisit = new Map();

/** @type {(name: string) => string | null} */
export function recall(name) {
  if (thisVisit.has(name)) return thisVisit.get(name);
  try {
    return localStorage.getItem(PREFIX + name);
  } catch {
    return null;
  }
}

/** @type {(name: string, value: string | null) => void} */
export function remember(name, value) {
  thisVisit.set(name, value);
  try {
    if (value === null) localStorage.removeItem(PREFIX + name);
    else localStorage.setItem(PREFIX + name, value);
  } catch (error) {
    console.warn(`${name} is kept for this visit only:`, error);
  }
}
