// Draw an answer by its shape, so that a handler's answers are drawn as a built-in task's are.

import { h } from "../common/dom.js";
import { json, percent } from "../common/format.js";
import { code } from "../common/widgets.js";

const LONGEST_SHOWN = 100_000;
const MOST_BARS = 50;
const CORNERS = ["xmin", "ymin", "xmax", "ymax"];

const isNumber = (value) => typeof value === "number";
const isScored = (each) => typeof each?.label === "string" && isNumber(each.score);
const isBoxed = (each) => isScored(each) && CORNERS.every((corner) => isNumber(each.box?.[corner]));
const isEntity = (each) => isNumber(each?.start) && isNumber(each.end) && (each.entity_group ?? each.entity);

/** `input` is the text or the file that was sent. */
export function drawn(output, input) {
  const list = Array.isArray(output) ? output : null;
  const boxes = list?.every(isBoxed) ? list : [];
  return [input instanceof File && preview(input, boxes), body(output, list, input)];
}

function body(output, list, input) {
  if (list?.length === 0) return h("p", "Nothing was found, or nothing reached its threshold.");
  if (list?.every(isScored)) return bars(list);
  if (list?.every(isEntity) && typeof input === "string") return entities(list, input);
  if (list?.length > 16 && list.every(isNumber)) return vector(list);
  if (typeof output === "string") return h("p.said", output);
  if (typeof output?.text === "string" && Object.keys(output).every(isAboutText))
    return h("p.said", output.text);
  return decisions(output?.answers) ?? asJson(output);
}

const isAboutText = (key) => ["text", "finish_reason", "logprobs", "chunks"].includes(key);

export function asJson(value) {
  const text = json(value);
  const rest = text.length > LONGEST_SHOWN ? "\n… cut here. Use curl for all of it." : "";
  return code(text.slice(0, LONGEST_SHOWN) + rest, "JSON");
}

function bars(scores) {
  const areShares = scores.every(({ score }) => score >= 0 && score <= 1);
  const top = areShares ? 1 : Math.max(...scores.map(({ score }) => Math.abs(score)));
  const bar = ({ label, score }) =>
    h(
      "li",
      h("span", label),
      h("strong", areShares ? percent(score) : score.toPrecision(4)),
      h(
        "svg",
        { "aria-hidden": "true" },
        h("rect", { width: `${(100 * Math.max(0, score)) / top}%`, height: "100%" }),
      ),
    );
  const rest = scores.length - MOST_BARS;
  return [h("ol.bars", scores.slice(0, MOST_BARS).map(bar)), rest > 0 && h("small", `And ${rest} more.`)];
}

/** The browser turns a picture upright as the server does, so the boxes fit. */
function preview(file, boxes) {
  const src = URL.createObjectURL(file);
  if (file.type.startsWith("audio/")) return h("audio", { src, controls: true });
  if (file.type.startsWith("video/")) return h("video", { src, controls: true });
  function onload() {
    URL.revokeObjectURL(src);
    const [across, down] = [image.naturalWidth, image.naturalHeight].map(
      (all) => (part) => `${(100 * part) / all}%`,
    );
    const names = [...new Set(boxes.map(({ label }) => label))];
    const outline = ({ label, box }) =>
      h(
        `svg.box.hue${names.indexOf(label) % 6}`,
        {
          x: across(box.xmin),
          y: down(box.ymin),
          width: across(box.xmax - box.xmin),
          height: down(box.ymax - box.ymin),
        },
        h("rect", { width: "100%", height: "100%" }),
        h("text", { x: 5, y: 16 }, label),
      );
    frame.append(h("svg", { "aria-hidden": "true" }, boxes.map(outline)));
  }
  const image = h("img", { src, alt: "The picture that was sent", onload, onerror: () => frame.remove() });
  const frame = h("div.picture", image);
  return frame;
}

function entities(found, text) {
  const characters = [...text]; // The model counts code points.
  const parts = [];
  let position = 0;
  for (const { start, end, entity, entity_group } of found.toSorted((a, b) => a.start - b.start)) {
    const words = characters.slice(Math.max(start, position), end).join("");
    parts.push(
      characters.slice(position, start).join(""),
      h("mark", words, h("small", String(entity_group ?? entity))),
    );
    position = Math.max(position, end);
  }
  return h("p.said", parts, characters.slice(position).join(""));
}

function vector(values) {
  const shown = values.slice(0, 4096);
  const top = Math.max(...shown.map(Math.abs)) || 1;
  const d = shown.map((value, index) => `M${index + 0.5} 0v${(-value / top).toFixed(3)}`).join("");
  const length = Math.sqrt(values.reduce((sum, value) => sum + value * value, 0));
  const canvas = { viewBox: `0 -1 ${shown.length} 2`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return [
    h("svg.vector", canvas, h("path", { d })),
    h("p", `${values.length} numbers, with a norm of ${length.toFixed(3)}`),
  ];
}

function decisions(answers) {
  const shares = (answer) => (isNumber(answer?.noul) ? { true: answer.noul } : answer?.probabilities);
  const questions = answers?.constructor === Object ? Object.entries(answers) : [];
  if (
    !questions.length ||
    !questions.every(([, answer]) => Object.values(shares(answer) ?? [null]).every(isNumber))
  )
    return null;
  return questions.map(([name, answer]) => {
    const named = (key) => (typeof answer.legend?.[key] === "string" ? answer.legend[key] : key);
    return [
      h("h3", name),
      bars(Object.entries(shares(answer)).map(([key, score]) => ({ label: named(key), score }))),
    ];
  });
}
