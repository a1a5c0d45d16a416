// Draw an output by its shape, so that a handler's answers are drawn as a built-in task's are.

import { h } from "../../common/dom.js";
import { isObject } from "../controls.js";
import { shapeText } from "../signature.js";
import { decisions, entities, isListOf } from "./language.js";
import { isTimed, preview, transcription } from "./media.js";
import { asJson, bars, isNumber, shapeOf, vector } from "./numbers.js";
import { paged } from "./paging.js";

const CORNERS = ["xmin", "ymin", "xmax", "ymax"];
const SHORTEST_VECTOR = 17;
const TEXT_KEYS = ["text", "finish_reason"];
const SPEECH_KEYS = ["text", "language", "duration", "segments", "words"];

const isScored = (value) => typeof value?.label === "string" && isNumber(value.score);
const isBoxed = (value) => isScored(value) && CORNERS.every((corner) => isNumber(value.box?.[corner]));
const hasOnly = (output, keys) =>
  typeof output?.text === "string" && Object.keys(output).every((key) => keys.includes(key));

/** `input` is what was sent, and `media` the kind of file that its form asks for. */
export function drawn(output, { input, media }, model) {
  const shown = input instanceof File && preview(input, media, isListOf(output, isBoxed) ? output : []);
  return [shown, body(output, input, shown, model)];
}

function body(output, input, player, model) {
  const hasMargins = model.facts.scores === "decision_function";
  if (Array.isArray(output) && !output.length)
    return h("p", "Nothing was found, or nothing reached its threshold.");
  if (isListOf(output, isScored)) return bars(output, hasMargins);
  if (isListOf(output, (row) => isListOf(row, isScored))) return numbered("Row", output, model);
  if (isListOf(output, isNumber) && output.length >= SHORTEST_VECTOR) return vector(output);
  if (isNumber(output)) return h("p.figure", String(output));
  if (typeof output === "string") return said(output);
  if (hasOnly(output, TEXT_KEYS)) return said(output.text);
  if (hasOnly(output, SPEECH_KEYS) && isTimed(output.segments ?? output.words))
    return transcription(output, player);
  return entities(output, input) ?? decisions(output) ?? asJson(output);
}

const said = (text) => h("p.said", text || h("span.muted", "The text is empty."));

/** Several outputs, each under its number. `inputs` has what each answers, if that is known. */
export function numbered(noun, outputs, model, inputs = []) {
  const entry = (output, index) =>
    h(
      "li.stack",
      outputs.length > 1 && h("h3", `${noun} ${index + 1}`),
      drawn(output, { input: inputs[index] }, model),
    );
  const entries = (part, start) => part.map((output, index) => entry(output, start + index));
  return paged(h("ol.numbered"), outputs, "answers", entries);
}

/** A table gets a list with an answer for each row, unless a handler has made something else of it. */
export const answerForEachRow = (noun) => (output, _, model) =>
  Array.isArray(output) && !isListOf(output, isScored) ? numbered(noun, output, model) : null;

export function namedTensors(output, _, { task }) {
  if (task !== "tensors" || !isObject(output)) return null;
  return Object.entries(output).map(([name, values]) => [
    h("h3", name, " ", h("small", shapeText(shapeOf(values)))),
    asJson(values),
  ]);
}
