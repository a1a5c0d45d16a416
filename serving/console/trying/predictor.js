// One form's panel: send its request to the predict route, and show the answer for as long as it holds.

import { get, parseExactly, path, send } from "../common/api.js";
import { h, patch, replace } from "../common/dom.js";
import { ref } from "../common/format.js";
import { button, card, form, warning } from "../common/widgets.js";
import { inFieldNames } from "./advice.js";
import { drawnReply } from "./answers/reply.js";
import { announce } from "./controls.js";
import { curlCard } from "./curl.js";
import { isStandard, parameterFields } from "./parameters.js";

export function predictor(inputForm, values, { model, state, leaving }) {
  const url = path("backends", model.id, "predict");
  const fields = h("div.stack");
  const outdated = h("div");
  const drawing = h("div.stack.answer");
  const curl = curlCard(url);
  let editor, parameters;
  let served = [];
  let options = null; // The backend's, as JSON.
  let present = null; // The request that the fields make now, if they make one.

  function buildFields() {
    const { example } = model;
    const showsExample = example.input === null || inputForm.fits(example);
    editor = inputForm.build(values, showsExample || model.isMadeUp ? example : { input: null }, model);
    parameters =
      inputForm.parameters &&
      parameterFields(inputForm.parameters, showsExample ? example.parameters : {}, values, model);
    replace(fields, guessNote(model), editor.node, parameters?.node);
  }

  /** `{json}`, or `{file, json}` where the JSON holds the parameters. `sent` is for drawing the answer. */
  function request() {
    const { file, json, ...sent } = editor.read();
    if (json) return { json, sent: JSON.parse(json) };
    const given = Object.entries(parameters?.read() ?? {}).filter(([, value]) => value !== undefined);
    if (given.length) sent.parameters = Object.fromEntries(given);
    if (file) return { file, json: JSON.stringify(sent.parameters), sent: { ...sent, input: file } };
    return { json: JSON.stringify(sent), sent };
  }

  function validRequest() {
    try {
      return request();
    } catch {
      return null; // Send says what is wrong with it.
    }
  }

  async function submit() {
    state.answers.delete(values);
    showAnswer("Waiting for the answer…");
    try {
      const asked = request();
      // The last poll may be from before a change. If this fails, the request says why.
      await get(path("backends", model.id)).then(update, () => {});
      const [servedThen, optionsThen] = [served, options];
      const text = await (await send("POST", url, bodyOf(asked), leaving)).text();
      state.answers.set(values, { asked, servedThen, optionsThen, text, reply: parseExactly(text) });
    } catch (error) {
      showAnswer("There is no answer, as the request failed.");
      throw inPageTerms(error);
    }
    showAnswer();
    onEdit(); // It may have been edited meanwhile.
  }

  function inPageTerms(error) {
    if (error.code !== "invalid_input" || !parameters) return error;
    const message = inFieldNames(error.message, parameters.labels);
    return Object.assign(error, { message: inputForm.reword?.(message) ?? message });
  }

  function showAnswer(otherwise = "It appears here.") {
    const answer = state.answers.get(values);
    replace(drawing, answer ? drawnReply(answer, inputForm, model) : h("p.muted", otherwise));
    showOutdated();
  }

  function onEdit() {
    present = validRequest();
    curl.show(present);
    showOutdated();
  }

  function showOutdated() {
    const answer = state.answers.get(values);
    const reason = answer && whyOutdated(answer, present, served, options);
    patch(outdated, reason && warning(reason, " Press Send for a new one."));
    drawing.classList.toggle("outdated", Boolean(reason));
  }

  function reset() {
    for (const name of Object.keys(values)) delete values[name];
    buildFields();
    announce(fields);
  }

  function update({ model: active, candidate, settings }) {
    options = JSON.stringify(settings.options);
    served = [active, candidate].filter(Boolean);
    showOutdated();
  }

  const node = form(submit, fields, h("button.primary", "Send"));
  node.noValidate = true; // The browser's own refusal would leave the last answer standing.
  node.oninput = onEdit;
  node.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) node.requestSubmit();
  };
  buildFields();
  onEdit();
  showAnswer();
  const input = card(null, h("div.heading", h("h2", "Input"), button("Reset", reset)), node);
  const answer = card("Answer", h("div.stack", { "aria-live": "polite" }, outdated, drawing));
  return { node: h("div.stack", h("div.columns", input, answer), curl.node), update };
}

function guessNote(model) {
  const isUnstated = !model.inputs.length && ["custom", "tensors", "classification"].includes(model.task);
  if (!model.isMadeUp || (isStandard(model) && !isUnstated)) return null;
  return h(
    "p.muted",
    "The bundle has no examples, and only its own code knows what it takes, so this form is a guess. ",
    "An example in its model.yaml would fill it in.",
  );
}

function bodyOf({ file, json }) {
  if (!file) return json;
  const body = new FormData();
  body.append("file", file);
  if (json) body.append("parameters", json);
  return body;
}

const identity = (version) => `${ref(version)} ${version.digest} ${version.disthash}`;

/** `served` holds the active version and any candidate, as last seen. An answer may be newer than that. */
function whyOutdated({ asked, reply, servedThen, optionsThen }, present, served, options) {
  if (asked.json !== present?.json || asked.file !== present.file)
    return "This answer is to an earlier input.";
  if (options && options !== optionsThen) return "The backend's options have changed since this answer.";
  const [now, then] = [served.map(identity), servedThen.map(identity)];
  if (!now.length || now.includes(identity(reply.model)) || String(now) === String(then)) return null;
  if (served.map(ref).includes(ref(reply.model))) return `${ref(reply.model)} has changed since this answer.`;
  return `This answer is from ${ref(reply.model)}, and the backend now serves ${ref(served[0])}.`;
}
