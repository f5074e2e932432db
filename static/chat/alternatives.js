// The answers that one turn has had. The one that is shown is the message, and it carries the others, each with the
// wording of the question that it answered.

import { overwrite } from "./format.js";

/** @typedef {import("./format.js").Message} Message */

/** @type {(answer: Message) => {count: number, position: number}} how many there are, and which one is shown */
export function answersOf({ alternatives = [], position = alternatives.length }) {
  return { count: alternatives.length + 1, position: Math.min(position, alternatives.length) };
}

/** @type {(question: Message, answer: Message) => {question: string, answer: Message}[]} all of them, oldest first */
export function everyAnswer(question, answer) {
  const { alternatives = [], position, ...shown } = answer;
  return alternatives.toSpliced(answersOf(answer).position, 0, { question: question.content, answer: shown });
}

/** @type {(question: Message, answer: Message, position: number) => void} changes both messages to that answer */
export function chooseAnswer(question, answer, position) {
  const alternatives = everyAnswer(question, answer);
  const [chosen] = alternatives.splice(position, 1);
  question.content = chosen.question;
  overwrite(answer, { ...chosen.answer, alternatives, position });
}
