// Turns a script's names and docstrings into a page's text.

import { number } from "../amounts.js";

/** Unwraps a docstring's lines, and keeps its paragraph breaks. */
export const paragraphs = (doc) => doc.trim().replace(/(?<=\S)\n(?![\s*-])/g, " ");

export function labelFor(name) {
  const words = name.replaceAll("_", " ").trim();
  return words.charAt(0).toUpperCase() + words.slice(1);
}

/** A script's title is its docstring's first line, or else its file's name. */
export function titleAndAbout({ name, doc }) {
  const [title, ...rest] = doc.split("\n");
  return { title: title.replace(/\.$/, "") || name, about: paragraphs(rest.join("\n")) };
}

/** The stages that `embed`, `generate_many` and `rerank` report. */
const STAGES = new Map(Object.entries({ embed: "Embedding", generate: "Generating", rerank: "Ranking" }));

/** What a function has given to `pyweb.progress`. */
export function statusText({ stage, done, total }) {
  const counted = total > 1 ? `${number(done)} of ${number(total)}` : !total && done ? number(done) : "";
  return [STAGES.get(stage) ?? stage, counted].filter(Boolean).join(" · ");
}
