// Scores as bars, vectors as strokes, and anything as JSON.

import { h } from "../../common/dom.js";
import { json, percent, score as digits } from "../../common/format.js";
import { code } from "../../common/widgets.js";
import { paged } from "./paging.js";

const CHARACTERS_A_PAGE = 100_000;
const STROKES_A_ROW = 4096;

export const isNumber = (value) => typeof value === "number";
export const shapeOf = (value) => (Array.isArray(value) ? [value.length, ...shapeOf(value[0])] : []);

export function asJson(value) {
  return paged(code("", "JSON"), json(value), "characters", (part) => part, CHARACTERS_A_PAGE);
}

/** Scores between 0 and 1 are shown as percentages, unless `areRaw`. Others are drawn from zero, either way. */
export function bars(scores, areRaw = false) {
  const lowest = scores.reduce((found, { score }) => Math.min(found, score), 0);
  const highest = scores.reduce((found, { score }) => Math.max(found, score), 0);
  const areInRange = lowest >= 0 && highest <= 1;
  const span = areInRange ? 1 : highest - lowest;
  const share = (length) => `${(100 * length) / span}%`;
  function bar({ label, score }) {
    const place = { x: share(Math.min(0, score) - lowest), width: share(Math.abs(score)), height: "100%" };
    return h(
      "li",
      h("span", label),
      h("strong", areInRange && !areRaw ? percent(score) : digits(score)),
      h("svg", { "aria-hidden": "true" }, h(score < 0 ? "rect.negative" : "rect", place)),
    );
  }
  return paged(h("ol.bars"), scores, "scores", (part) => part.map(bar));
}

export function vector(values) {
  const top = values.reduce((found, value) => Math.max(found, Math.abs(value)), 0) || 1;
  const norm = Math.sqrt(values.reduce((sum, value) => sum + value * value, 0));
  function row(part) {
    const d = part.map((value, index) => `M${index + 0.5} 0v${(-value / top).toFixed(3)}`).join("");
    const width = Math.min(values.length, STROKES_A_ROW);
    const canvas = { viewBox: `0 -1 ${width} 2`, preserveAspectRatio: "none", "aria-hidden": "true" };
    return h("svg.vector", canvas, h("path", { d }));
  }
  function rows(part) {
    const starts = Array.from(
      { length: Math.ceil(part.length / STROKES_A_ROW) },
      (_, index) => index * STROKES_A_ROW,
    );
    return starts.map((start) => row(part.slice(start, start + STROKES_A_ROW)));
  }
  return [
    paged(h("div"), values, "numbers", rows, STROKES_A_ROW),
    h("p", `${values.length} numbers, with a norm of ${norm.toFixed(3)}`),
  ];
}
