// Forms for a file, or for a text and files together.

import { h, replace } from "../../common/dom.js";
import { size } from "../../common/format.js";
import { dropZone, field } from "../../common/widgets.js";
import { announce, attachments, bound, bytesOf } from "../controls.js";
import { namedByContent } from "../downloads.js";

const NAMES = { image: "Picture", audio: "Sound", video: "Video", csv: "CSV file" };
const ONE_OF = new Intl.ListFormat("en", { type: "disjunction" });

/** `kinds` are keys of NAMES. With none, the file may be anything. */
export function fileForm(...kinds) {
  const names = kinds.map((kind) => `a ${kind === "csv" ? NAMES.csv : (NAMES[kind]?.toLowerCase() ?? kind)}`);
  const wanted = ONE_OF.format(names) || "a file";

  function build(values, { input }) {
    const example = exampleFile(input);
    const chosen = h("p.muted");
    const picker = h("input", {
      type: "file",
      "aria-label": "File to send",
      onchange: () => take(picker.files[0]),
    });
    const file = () => values.file ?? example;

    function take(given) {
      if (!given) return;
      values.file = given;
      showChosen();
      announce(chosen);
    }
    function showChosen() {
      replace(chosen, file() ? `${file().name}, ${size(file().size)}` : "None is chosen yet.");
    }
    function read() {
      if (!file()) throw new Error(`Choose ${wanted} first.`);
      return { file: file() };
    }

    showChosen();
    const title = h("p", h("strong", `Drop ${wanted} here`));
    const label = h("label.button", "Choose a file", picker);
    return { node: dropZone((dropped) => take(dropped.files[0]), title, chosen, label), read };
  }
  return { name: "File", fits: ({ input }) => typeof input?.b64 === "string", build, media: kinds[0] };
}

const examples = new Map();

/** The same content gives the same File, so that an answer to it is still seen to be one. */
function exampleFile(input) {
  if (typeof input?.b64 !== "string") return null;
  const name = namedByContent("example", input.b64);
  try {
    const bytes = bytesOf(input.b64.replaceAll("-", "+").replaceAll("_", "/"));
    if (!examples.has(name)) examples.set(name, Object.assign(new File([bytes], name), { isExample: true }));
  } catch {
    return null; // It is not base64, but is still there as JSON.
  }
  return examples.get(name);
}

/** A text and media that are embedded together, as one vector. */
export function mixedForm(modalities) {
  function build(values) {
    const text = bound(h("textarea", { rows: 3 }), values, "text");
    const kinds = modalities.filter((kind) => Object.hasOwn(NAMES, kind));
    const pickers = kinds.map((kind) => [
      kind,
      attachments(NAMES[kind], values, kind, { accept: `${kind}/*` }),
    ]);
    function read() {
      const input = text.value ? { text: text.value } : {};
      for (const [kind, picker] of pickers) {
        for (const { url } of picker.read()) input[kind] = url;
      }
      return { input };
    }
    const node = [
      modalities.includes("text") && field("Text to embed", text),
      pickers.map(([, { node }]) => node),
    ];
    return { node, read };
  }
  return { name: "Mixed", fits: () => false, build };
}
