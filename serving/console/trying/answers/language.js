// Answers about a text: marked entities, an answer in its context, filled masks, rankings and decisions.
//
// Each gives null for an output of another shape, as a handler's may be.

import { h } from "../../common/dom.js";
import { percent, score as digits } from "../../common/format.js";
import { isObject } from "../controls.js";
import { bars, isNumber } from "./numbers.js";

export const isListOf = (value, test) => Array.isArray(value) && value.length > 0 && value.every(test);
const isSpan = (value) => isNumber(value?.start) && isNumber(value.end);

/** Each span is `{start, end, tag, score}`. One that lies within an earlier one gets only its tag. */
function marked(text, spans) {
  const characters = [...text]; // The model counts code points.
  const parts = [];
  let position = 0;
  for (const { start, end, tag, score } of spans.toSorted((a, b) => a.start - b.start)) {
    const words = characters.slice(Math.max(start, position), end).join("");
    const title = isNumber(score) && percent(score);
    parts.push(
      characters.slice(position, start).join(""),
      h("mark", { title }, words, tag && h("small", tag)),
    );
    position = Math.max(position, end);
  }
  return h("p.said", parts, characters.slice(position).join(""));
}

export function entities(output, text) {
  const tagOf = (entity) => entity.entity_group ?? entity.entity;
  if (typeof text !== "string" || !isListOf(output, (entity) => isSpan(entity) && tagOf(entity))) return null;
  return marked(
    text,
    output.map((entity) => ({ ...entity, tag: String(tagOf(entity)) })),
  );
}

export function answerInContext(output, { input }) {
  const answers = [output].flat();
  if (
    !isListOf(answers, (found) => isSpan(found) && typeof found.answer === "string" && isNumber(found.score))
  )
    return null;
  const [best] = answers;
  const scores = answers.map(({ answer, score }) => ({ label: answer || "There is no answer", score }));
  return [bars(scores), marked(input.context, best.answer ? [best] : [])];
}

export function filledMasks(output) {
  const areWords = (list) =>
    isListOf(list, (word) => typeof word?.token_str === "string" && isNumber(word.score));
  const words = (list) => bars(list.map(({ token_str, score }) => ({ label: token_str, score })));
  if (areWords(output)) return [h("p.said", output[0].sequence), words(output)];
  if (!isListOf(output, areWords)) return null;
  return output.map((list, index) => [h("h3", `Mask ${index + 1}`), words(list)]);
}

/** `scores` has one for each of the inputs. They are often logits, so they are never shown as percentages. */
export function ranking(scores, { inputs }) {
  if (!isListOf(scores, isNumber)) return null;
  const ranked = scores.map((score, index) => ({
    label: [h("small", `${index + 1}. `), inputs[index].document],
    score,
  }));
  ranked.sort((a, b) => b.score - a.score);
  return [h("small", "The best first. Each has its number in your list."), bars(ranked, true)];
}

export function decisions(output) {
  const shares = (answer) => (isNumber(answer?.noul) ? { true: answer.noul } : answer?.probabilities);
  const questions = isObject(output?.answers) ? Object.entries(output.answers) : [];
  if (!isListOf(questions, ([, answer]) => isListOf(Object.values(shares(answer) ?? {}), isNumber)))
    return null;
  return questions.map(([name, answer]) => {
    const named = (key) => (typeof answer.legend?.[key] === "string" ? answer.legend[key] : key);
    const findings = [
      typeof answer.choice === "string" && answer.choice,
      isNumber(answer.score) && `level ${digits(answer.score)}, counted from 0`,
      isNumber(answer.confidence) && `confidence ${percent(answer.confidence)}`,
    ];
    return [
      h("h3", name, " ", h("small", findings.filter(Boolean).join(", "))),
      bars(Object.entries(shares(answer)).map(([key, score]) => ({ label: named(key), score }))),
    ];
  });
}
