// Send a backend one request, in the form that fits its task.

import { asJson, drawn } from "./answers.js";
import {
  curl,
  dataWords,
  get,
  LONGEST_INLINE,
  parseExactly,
  parseVerbatim,
  path,
  send,
} from "../common/api.js";
import { chat } from "./chat.js";
import { h, replace } from "../common/dom.js";
import { duration, json, ref, size } from "../common/format.js";
import {
  card,
  choice,
  command,
  dropZone,
  field,
  filesInput,
  form,
  parsed,
  problem,
} from "../common/widgets.js";

const MEDIA_TASKS = ["image-classification", "object-detection", "detection", "automatic-speech-recognition"];
const MEDIA_NAMES = { image: "Picture", audio: "Sound", video: "Video" };

export function tryTab(id, signal) {
  const node = h("div.stack", h("p.muted", "Waiting for the model…"));
  let [builtFor, isTouched] = [null, false];
  for (const name of ["input", "submit", "drop"]) node.addEventListener(name, () => (isTouched = true));
  const kind = ({ task, model }) => `${task} ${model?.digest}`;
  async function update(backend) {
    if (backend.state === "Error" && !builtFor) return replace(node, problem(backend.last_error));
    if (isTouched || !backend.ready || builtFor === kind(backend)) return;
    // This may wake a backend that sleeps.
    const found = parseVerbatim(await (await send("GET", path("backends", id, "examples"))).text());
    const awake = await get(path("backends", id));
    builtFor = kind(awake);
    if (!isTouched) replace(node, modes(awake, found.examples[0], found.made_up, signal));
  }
  return { node, update };
}

function modes(backend, example = { input: null, parameters: {} }, isMadeUp, signal) {
  const editors = { Text: textEditor, File: fileEditor, JSON: jsonEditor };
  if (backend.facts.mixed_inputs) editors.Mixed = (example) => mixedEditor(example, backend.facts.modalities);
  const generates = backend.task === "text-generation";
  const panels = new Map(
    generates ? [[backend.facts.chat === false ? "Complete" : "Chat", chat(backend, signal)]] : [],
  );
  for (const [name, editor] of Object.entries(editors)) {
    if (!generates || name === "JSON") panels.set(name, predictor(backend.id, editor(example), signal));
  }
  const first = generates ? [...panels.keys()][0] : fittingMode(backend, example.input, isMadeUp);
  const shown = h("div", panels.get(first));
  const onchange = (event) => replace(shown, panels.get(event.target.value));
  const radio = (value) => choice(value, { type: "radio", name: "form", value, checked: value === first });
  return [
    h("div.modes", { role: "radiogroup", "aria-label": "Input", onchange }, [...panels.keys()].map(radio)),
    shown,
  ];
}

function fittingMode({ task, inputs, facts }, input, isMadeUp) {
  if (facts.modalities?.includes("text") === false) return "File";
  const takesPictures = task === "classification" && inputs.length === 1 && inputs[0].shape?.length === 4;
  if (input === null || input.b64 || MEDIA_TASKS.includes(task)) return "File";
  if (isMadeUp && task === "custom") return "JSON"; // Nothing says what a handler takes.
  return typeof input === "string" ? "Text" : takesPictures ? "File" : "JSON";
}

// An editor gives `{node, request}`. `request` gives the body, curl's words for it, and the input to draw on.

function jsonRequest(body, input) {
  return { body, input, words: dataWords(body) };
}

/** `parameters` is JSON as text, or empty. */
function inputRequest(input, parameters) {
  const rest = parameters && `, "parameters": ${parameters}`;
  return jsonRequest(`{"input": ${JSON.stringify(input)}${rest}}`, input);
}

function textEditor({ input, parameters }) {
  const text = h("textarea", { rows: 6 }, typeof input === "string" && input);
  const more = parametersEditor(parameters);
  const request = () => inputRequest(text.value, more.read());
  return { node: [field("Text to send", text), more.node], request };
}

/** A text and media that are embedded together, as one vector. */
function mixedEditor({ parameters }, modalities) {
  const text = h("textarea", { rows: 3 });
  const kinds = modalities.filter((kind) => kind in MEDIA_NAMES);
  const pickers = new Map(kinds.map((kind) => [kind, filesInput({ accept: `${kind}/*` })]));
  const more = parametersEditor(parameters);
  function request() {
    const input = text.value ? { text: text.value } : {};
    for (const [kind, picker] of pickers) {
      for (const { url } of picker.chosen()) input[kind] = url;
    }
    return inputRequest(input, more.read());
  }
  const node = [
    modalities.includes("text") && field("Text to embed", text),
    [...pickers].map(([kind, picker]) => field(MEDIA_NAMES[kind], picker.node)),
    more.node,
  ];
  return { node, request };
}

function jsonEditor({ input, parameters }) {
  const whole = { input, ...(Object.keys(parameters).length && { parameters }) };
  const compact = JSON.stringify(whole);
  const start = compact.length > LONGEST_INLINE ? compact : json(whole);
  const text = h("textarea.mono", { rows: 12, spellcheck: "false" }, start);
  function request() {
    const body = checked(text.value, "The request");
    return jsonRequest(body, JSON.parse(body).input);
  }
  return { node: field("Request", text), request };
}

function fileEditor({ input, parameters }) {
  const more = parametersEditor(parameters);
  const chosen = h("p.muted", "A picture, a sound, a video, or whatever the model takes.");
  const picker = h("input", {
    type: "file",
    "aria-label": "File to send",
    onchange: () => take(picker.files[0]),
  });
  let file;
  function take(given) {
    if (!given) return;
    file = given;
    replace(chosen, `${file.name}, ${size(file.size)}`);
    picker.form?.dispatchEvent(new Event("input"));
  }
  if (typeof input?.b64 === "string") take(fileOf(input.b64));
  function request() {
    if (!file) throw new Error("Choose a file first.");
    const [body, given] = [new FormData(), more.read()];
    body.append("file", file);
    if (given) body.append("parameters", given);
    const name = /[,;"\\]|^[-\s]|\s$/.test(file.name)
      ? `"./${file.name.replace(/["\\]/g, "\\$&")}"`
      : file.name;
    return {
      body,
      input: file,
      words: ["-F", `file=@${name}`, ...(given ? ["--form-string", `parameters=${given}`] : [])],
    };
  }
  const label = h("label.button", "Choose a file", picker);
  const zone = dropZone(
    (dropped) => take(dropped.files[0]),
    h("p", h("strong", "Drop a file here")),
    chosen,
    label,
  );
  return { node: [zone, more.node], request };
}

function fileOf(base64) {
  try {
    return new File([Uint8Array.from(atob(base64), (each) => each.charCodeAt(0))], "example");
  } catch {
    return null; // In another alphabet. It is still there as JSON.
  }
}

function parametersEditor(parameters) {
  const value = Object.keys(parameters).length ? JSON.stringify(parameters) : "";
  const input = h("input.mono", { value, placeholder: `{"top_k": 3}`, spellcheck: "false" });
  const read = () => input.value.trim() && checked(input.value, "The parameters field");
  return { node: field("Parameters, as JSON (optional)", input), read };
}

/** The JSON as it was typed, on one line. */
function checked(text, name) {
  parsed(text, name);
  return text.trim().replace(/[ \t]*\n[ \t]*/g, " ");
}

function predictor(id, editor, signal) {
  const url = path("backends", id, "predict");
  const [answer, line] = [
    h("div.stack", { "aria-live": "polite" }, h("p.muted", "It appears here.")),
    h("div"),
  ];
  function showCurl() {
    try {
      replace(line, card("The same with curl", command(curl(url, ...editor.request().words))));
    } catch {
      replace(line); // Not yet a request.
    }
  }
  async function submit() {
    const { body, input } = editor.request();
    replace(answer);
    const reply = parseExactly(await (await send("POST", url, body, signal)).text());
    replace(
      answer,
      "outputs" in reply ? reply.outputs.slice(0, 50).map((each) => drawn(each)) : drawn(reply.output, input),
      h("small", `${ref(reply.model)}, in ${duration(reply.timing.server_ms)}`),
      h("details", h("summary", "As JSON"), asJson(reply)),
    );
  }
  const node = form(submit, editor.node, h("button.primary", "Send"));
  node.oninput = showCurl;
  node.onkeydown = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) ? node.requestSubmit() : true;
  showCurl();
  return h("div.stack", h("div.columns", card("Input", node), card("Answer", answer)), line);
}
