// Runs pyweb/server/page.py off the main thread, and carries its messages to and from chat.js.

import { readSite, startPython } from "./python.js";

async function start(query) {
  const site = await readSite();
  // A global, so that the browser's console can reach Python.
  self.pyodide = await startPython(site);
  const chat = self.pyodide.pyimport("pyweb.server.page").Chat((json) => postMessage(JSON.parse(json)));
  self.onmessage = ({ data }) => chat.obey(JSON.stringify(data));
  await chat.obey(JSON.stringify({ type: "load", url: site.packs[0].url, context: site.context, query }));
}

self.onmessage = ({ data }) =>
  start(data.query).catch((error) => {
    console.error(error);
    // A Python error's message is its whole traceback.
    const cause = String(error.message ?? error).trim().split("\n").at(-1);
    postMessage({ type: "error", name: error.name, text: `Python did not start: ${cause}` });
  });
