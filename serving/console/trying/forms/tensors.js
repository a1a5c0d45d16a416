// The form for a model that takes named tensors.

import { parseVerbatim } from "../../common/api.js";
import { h } from "../../common/dom.js";
import { field } from "../../common/widgets.js";
import { shapeOf } from "../answers/numbers.js";
import { namedTensors } from "../answers/shapes.js";
import { bound, codeArea, isObject } from "../controls.js";
import { shapeText } from "../signature.js";

const LONGEST_EDITED = 20_000;
const NOT_MADE_UP = "..."; // The server's word for a tensor that it cannot make up.

export function holdsPictures({ shape }) {
  return (
    shape?.length === 4 && [shape[1], shape[3]].some((size) => [1, 3].includes(size) || /channel/.test(size))
  );
}

export function tensorsForm() {
  const fits = ({ input }) => isObject(input) && !("b64" in input);
  return { name: "Tensors", fits, build, draw: namedTensors };
}

function build(values, { input }, { inputs, facts, isMadeUp, hasHandler }) {
  const given = new Map(isObject(input) ? Object.entries(input) : []);
  // A request may also set an input that the model does not list, or that its handler reads.
  const unlisted = [...given.keys()].filter((name) => !inputs.some((spec) => spec.name === name));
  const specs = [...inputs, ...unlisted.map((name) => ({ name }))];
  const tensors = specs.map((spec) => tensor(spec, given.get(spec.name), values, hasHandler));
  const lacksOption = inputs.some(holdsPictures) && !facts.image && !hasHandler;
  const node = [
    tensors.map(({ node }) => node),
    isMadeUp && given.size > 0 && h("small", "The bundle has no examples, so these values are made up."),
    lacksOption &&
      h(
        "small",
        "It takes no picture files, as its model.yaml has no ",
        h("code", "options.image"),
        " to say how to prepare one.",
      ),
  ];
  return {
    node,
    read: () => ({ input: Object.fromEntries(tensors.map(({ name, read }) => [name, read()])) }),
  };
}

function tensor({ name, dtype, shape, required }, given, values, hasHandler) {
  const example = given === NOT_MADE_UP ? undefined : given;
  const written = JSON.stringify(example) ?? "";
  const isLong = written.length > LONGEST_EDITED;
  const needs = shape ? `values of shape ${shapeText(shape)}, as JSON lists` : "its value, as JSON";
  const placeholder = isLong
    ? `Left empty, it has the example's values, of shape ${shapeText(shapeOf(example))}.`
    : `${required ? "It needs" : "Optional:"} ${needs}.`;
  const text = bound(codeArea(3, placeholder), values, `tensor ${name}`, isLong ? "" : written);

  function read() {
    if (!text.value.trim()) {
      if (isLong) return example;
      if (required && !hasHandler) throw new Error(`“${name}” is empty. It needs ${needs}.`);
      return undefined;
    }
    try {
      return parseVerbatim(text.value);
    } catch (error) {
      throw new Error(`“${name}” is not valid JSON: ${error.message}`);
    }
  }
  const kind = [dtype, shape && shapeText(shape)].filter(Boolean).join(" ");
  return { name, node: field([name, h("small", ` ${kind}`)], text), read };
}
