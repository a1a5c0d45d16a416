// The names, types and shapes that a model declares.

import { h } from "../common/dom.js";
import { card, sides } from "../common/widgets.js";

export const shapeText = (shape) => (shape ? `[${shape.join(", ")}]` : "not stated");

export function signature({ inputs, outputs, facts, hasHandler }) {
  if (facts.columns || !(inputs.length || outputs.length)) return null; // A table's form lists its columns.
  const note = hasHandler && h("small", "These are the model's own. Its handler may take and give others.");
  return h(
    "div.columns.signature",
    specs("The model's inputs", inputs, note),
    specs("The model's outputs", outputs),
  );
}

function specs(title, list, note) {
  const row = ({ name, dtype, shape, required }) => [
    [name, !required && " (optional)"],
    dtype ?? "not stated",
    shapeText(shape),
  ];
  const content = list.length
    ? sides(["Name", "Type", "Shape"], list.map(row))
    : h("p.muted", "None are stated.");
  return card(title, content, note);
}
