// Which forms each task has, and which parameters modelbay's own runtimes take with each.
//
// A form is `{name, fits, build, parameters, draw, reword}`. `fits` says whether it can show an example.
// `build` gives `{node, read}`, and `read` gives `{input}`, `{inputs}`, `{file}` or a whole body as `{json}`.
// A form with a `panel` does all of that itself.

import { answerInContext, filledMasks, ranking } from "./answers/language.js";
import { chatForm } from "./chat/chat.js";
import { decisionForm } from "./forms/decision.js";
import { fileForm, mixedForm } from "./forms/files.js";
import { jsonForm } from "./forms/json.js";
import { csvForm, recordsForm } from "./forms/records.js";
import { holdsPictures, tensorsForm } from "./forms/tensors.js";
import { documentsForm, objectForm, textForm } from "./forms/texts.js";

const CLASSIFYING = ["top_k", "truncate"];
const ZERO_SHOT = ["candidate_labels", "multi_label", "hypothesis_template", ...CLASSIFYING];
const WRITING = [
  ...["max_tokens", "min_tokens", "num_beams", "temperature", "top_p", "seed"],
  ...["repetition_penalty", "length_penalty", "no_repeat_ngram_size"],
];
const ANSWERING = [
  ...["top_k", "handle_impossible_answer", "max_answer_len"],
  ...["align_to_words", "max_seq_len", "doc_stride"],
];
const MAX_COLUMNS = 1000;

const taking = (parameters, ...forms) => forms.filter(Boolean).map((form) => ({ ...form, parameters }));

const TASKS = new Map([
  ["text-classification", textClassifier],
  ["zero-shot-classification", () => [zeroShotForm()]],
  ["token-classification", () => taking(["truncate"], textForm())],
  ["question-answering", () => taking(ANSWERING, questionForm())],
  ["fill-mask", ({ facts }) => taking([...CLASSIFYING, "targets"], maskForm(facts))],
  ["text2text-generation", textToText],
  ["summarization", textToText],
  ["translation", textToText],
  ["text-generation", ({ facts }) => [chatForm(facts.chat !== false)]],
  ["embedding", embedder],
  ["rerank", () => taking(["truncate"], { ...documentsForm(), draw: ranking })],
  ["decision", (model) => [decisionForm(), ...(isNli(model) ? [zeroShotForm()] : [])]],
  ["image-classification", () => taking(["top_k"], fileForm("image"))],
  ["object-detection", () => taking(["top_k", "threshold"], fileForm("image"))],
  ["detection", (model) => taking([], fileForm("image"), model.inputs.length > 0 && tensorsForm())],
  ["image-to-text", () => taking(WRITING, fileForm("image"))],
  ["audio-classification", () => taking(CLASSIFYING, fileForm("audio"))],
  ["automatic-speech-recognition", speech],
  ["classification", (model) => taking(["top_k"], ...byInputs(model))],
]);

/** The forms for this model. JSON comes last, and takes any request. */
export function formsOf(model) {
  const own = TASKS.get(model.task)?.(model) ?? taking([], ...byInputs(model));
  return [...own, jsonForm()];
}

/** The form to open with: the first that can show the bundle's example. */
export function firstForm(forms, model) {
  if (!model.isMadeUp) return forms.find(({ fits }) => fits(model.example));
  const isUnknown = !TASKS.has(model.task) && !model.inputs.length;
  return isUnknown ? forms.at(-1) : forms[0];
}

/** For a task whose name does not say what goes in: a table's, a tensor model's or a handler's own. */
function byInputs({ task, inputs, facts, hasHandler }) {
  if (facts.columns && inputs.length) return tableForms(inputs, facts);
  if (!inputs.length) return task === "tensors" && !hasHandler ? [] : [textForm(), fileForm()];
  if (facts.modalities?.includes("image")) return [fileForm("image"), tensorsForm()];
  if (hasHandler && inputs.some(holdsPictures)) return [fileForm("image"), tensorsForm()];
  const takesStrings = inputs.length === 1 && ["string", "bytes"].includes(inputs[0].dtype);
  return hasHandler || takesStrings ? [tensorsForm(), textForm(), fileForm()] : [tensorsForm()];
}

function tableForms(inputs, facts) {
  const [{ name, dtype }] = inputs;
  if (facts.columns === 1 && name === "input" && dtype === "string") return [textForm(), csvForm()];
  return facts.columns > MAX_COLUMNS ? [csvForm()] : [recordsForm(inputs, facts), csvForm()];
}

function isNli({ impl, labels, task, facts, hasHandler }) {
  const entails = labels.length > 1 && labels.some((label) => /^entail/i.test(label));
  return impl === "transformers" && entails && (task === "decision" ? facts.scorer === "nli" : !hasHandler);
}

function textClassifier(model) {
  const pair = objectForm("Pair", { text: ["First text", 3], text_pair: ["Second text", 3] });
  const own = taking(CLASSIFYING, textForm(), model.impl === "transformers" && pair);
  return isNli(model) ? [zeroShotForm(), ...own] : own;
}

function zeroShotForm() {
  const fits = ({ input, parameters }) => typeof input === "string" && "candidate_labels" in parameters;
  return { ...textForm(), name: "Your labels", fits, parameters: ZERO_SHOT };
}

function questionForm() {
  const form = objectForm("Question", { question: ["Question", 1], context: ["Context", 8] });
  return { ...form, draw: answerInContext };
}

function maskForm({ mask_token }) {
  return { ...textForm(mask_token && `Write ${mask_token} where a word is missing.`), draw: filledMasks };
}

function textToText({ facts }) {
  const tasks = facts.tasks?.length ? ["task"] : [];
  const languages = facts.languages ? ["src_lang", "tgt_lang"] : [];
  return taking([...tasks, ...languages, ...WRITING, "truncate"], textForm());
}

function embedder({ facts }) {
  const modalities = facts.modalities ?? ["text", "image", "audio", "video"];
  const media = modalities.filter((modality) => modality !== "text");
  return taking(
    ["dimensions", "truncate", "input_type"],
    modalities.includes("text") && textForm(),
    media.length > 0 && fileForm(...media),
    facts.mixed_inputs && mixedForm(modalities),
  );
}

function speech({ facts }) {
  const multilingual = facts.translates ? ["language", "task", "prompt", "temperature"] : [];
  return taking(["timestamp_granularities", ...multilingual], fileForm("audio", "video"));
}
