// The file that was sent, with what the model found in it: boxes on a picture, or the times of speech.

import { h } from "../../common/dom.js";
import { facts } from "../../common/widgets.js";
import { isNumber } from "./numbers.js";
import { paged } from "./paging.js";

const addresses = new WeakMap();

/** `expected` is the kind of media to assume of a file without a type, such as a bundle's example. */
export function preview(file, expected, boxes) {
  const kind = /^(image|audio|video)\//.exec(file.type)?.[1] ?? expected ?? "image";
  if (kind === "csv") return null;
  if (!addresses.has(file)) addresses.set(file, URL.createObjectURL(file));
  const src = addresses.get(file);
  return kind === "image" ? picture(src, boxes) : h(kind, { src, controls: true });
}

/** The browser turns a picture upright as the server does, so the boxes fit. */
function picture(src, boxes) {
  function onload() {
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

export const isTimed = (list) =>
  Array.isArray(list) && list.every((part) => isNumber(part?.start) && isNumber(part.end));

function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

/** A press on a time plays `player` from there. */
export function transcription({ text, language, duration, segments, words }, player) {
  function line({ start, end, text, word }) {
    const times = `${clock(start)}–${clock(end)}`;
    function onclick() {
      player.currentTime = start;
      player.play().catch(() => {}); // The browser cannot play every format that the server reads.
    }
    const canPlay = player instanceof HTMLMediaElement;
    return h(
      "li",
      canPlay ? h("button", { type: "button", onclick }, times) : h("small", times),
      h("span", text ?? word),
    );
  }
  const timed = (parts, noun) =>
    isTimed(parts) && paged(h("ol.timed"), parts, noun, (part) => part.map(line));
  return [
    h("p.said", text.trim() || h("span.muted", "No speech was heard.")),
    facts({ Language: language, Length: isNumber(duration) ? clock(duration) : null }),
    timed(segments, "segments"),
    timed(words, "words"),
  ];
}
