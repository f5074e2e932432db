// Turns code and TeX into markup for typesetting.js, which ends this worker if a piece takes too long.

/** @param {{data: {url: string, source: string, language?: string, display?: boolean}}} message */
self.onmessage = async ({ data: { url, source, language, display } }) => {
  let library;
  try {
    library = (await import(url)).default;
  } catch {
    return postMessage({ state: "unavailable" });
  }
  postMessage({ state: "started" });
  try {
    const markup = language ? library.highlight(source, { language }).value : mathml(library, source, display);
    postMessage({ state: "done", markup });
  } catch {
    postMessage({ state: "done" }); // The language is unknown, or the TeX is wrong.
  }
};

function mathml(temml, tex, displayMode) {
  // In TeX a bare % hides the rest of its line, but a model means per cent.
  const markup = temml.renderToString(tex.replace(/(?<!\\)%/g, "\\%"), { displayMode, throwOnError: true, wrap: "tex" });
  // The content security policy forbids style attributes, even in markup that is only being parsed.
  return markup.replaceAll(' style="', ' data-style="');
}
