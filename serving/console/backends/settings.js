// A backend's settings and its release policy, described by the API's own schema.

import { call, get, getVerbatim, parseVerbatim, path } from "../common/api.js";
import { ask } from "../common/dialogs.js";
import { h, patch } from "../common/dom.js";
import { asText, json } from "../common/format.js";
import {
  button,
  card,
  choice,
  field,
  notify,
  parsed,
  prose,
  table,
  unloadFirstChoice,
} from "../common/widgets.js";
import { changeOutcome, latestChange } from "../switching/last_change.js";
import { devicePicker } from "./device.js";

const ROUTE = "/api/v1/backends/{id}";

export function settingsTab(id) {
  const node = h("div.stack.settings");
  let paths = null;
  async function update(backend, events) {
    paths ??= (await get("openapi.json")).paths;
    const schemas = ({ requestBody }) => requestBody.content["application/json"].schema.properties;
    const change = latestChange(backend);
    const isGiven = (key) => key in backend.given_settings;
    patch(
      node,
      change.kind === "change" && changeOutcome(change, backend, events),
      card(
        "Settings",
        h("p.muted", "Those in bold were set for this backend. A change loses no request."),
        rows(backend.settings, schemas(paths[ROUTE].patch), isGiven, (key, schema) =>
          changeSetting(id, key, schema),
        ),
      ),
      card(
        "Release policy",
        h("p.muted", "Every switch has to meet it, whoever asks."),
        rows(
          backend.policy,
          schemas(paths[`${ROUTE}/policy`].put),
          () => false,
          (key, schema) => changePolicy(id, key, schema),
        ),
      ),
    );
  }
  return { node, update, showsEvents: true };
}

function rows(values, schemas, isGiven, change) {
  const row = ([key, value]) => [
    h("code", key),
    h(isGiven(key) ? "strong" : "span", shown(value)),
    h("small", prose(schemas[key].description)),
    h(
      "div.actions",
      button("Change", () => change(key, schemas[key]), { "aria-label": `Change ${key}` }),
    ),
  ];
  return table(["Name", "Value", "Meaning", ""], Object.entries(values).map(row));
}

const shown = (value) => (value === null ? "not set" : asText(value));

async function changeSetting(id, key, schema) {
  const url = path("backends", id);
  const backend = await getVerbatim(url);
  const [value, given] = [backend.settings[key], backend.given_settings[key] ?? null];
  const editor = key === "device" ? await devicePicker(value) : editorOf(key, schema, given);
  async function submit({ reason, force, unloadsFirst }) {
    const choices = { force: force?.checked, strategy: unloadsFirst.checked ? "replace" : undefined };
    await call("PATCH", `${url}?wait=false`, { [key]: editor.read(), ...choices, reason: reason.value });
    scrollTo(0, 0); // Where its outcome appears.
  }
  const describe = ({ model, settings }) => [model?.digest, settings[key]];
  const subject = { name: id, shown: backend, read: () => getVerbatim(url), describe };
  ask(
    { title: `Change ${key} of ${id}`, verb: "Change", subject, submit },
    h("p", prose(schema.description), ` It is ${shown(value)} now.`),
    editor.node,
    unloadFirstChoice(),
    key === "options" &&
      choice("Skip the checks of the policy and the evaluation set", { type: "checkbox", name: "force" }),
  );
}

async function changePolicy(id, key, schema) {
  const url = path("backends", id, "policy");
  const policy = await get(url);
  const editor = editorOf(key, schema, policy[key]);
  async function submit({ reason }) {
    const changed = await call("PATCH", url, { [key]: editor.read(), reason: reason.value });
    notify(`${key} is ${shown(changed[key])} now.`);
  }
  const subject = {
    name: `The policy of ${id}`,
    shown: policy,
    read: () => get(url),
    describe: (each) => each[key],
  };
  ask(
    { title: `Change ${key} of ${id}`, verb: "Change", subject, submit },
    h("p", prose(schema.description)),
    editor.node,
  );
}

/** Gives `{node, read}`. An empty field reads as null, which brings the default back. */
function editorOf(name, schema, value) {
  const types = (schema.anyOf ?? [schema]).map(({ type }) => type);
  let [control, parse] = [null, parseVerbatim];
  if (types.includes("boolean")) {
    const option = (text, label = text) =>
      h("option", { value: text, selected: text === String(value) }, label);
    control = h("select", { name }, option("", "The default"), option("true"), option("false"));
  } else if (types.includes("object") || types.includes("array")) {
    control = h("textarea.mono", { name, rows: 6, spellcheck: "false" }, value !== null && json(value));
    parse = (text) =>
      parsed(text, "The value", types.includes("array") ? Array : Object) && parseVerbatim(text);
  } else {
    const isText = types.includes("string");
    const numeric = { type: "number", step: types.includes("integer") ? 1 : "any" };
    control = h("input", { name, value: value === null ? "" : shown(value), ...(!isText && numeric) });
    parse = isText ? String : Number;
  }
  const hint = control.matches("select") ? null : "Leave it empty for the default.";
  return {
    node: field(control.matches("textarea") ? "Value, as JSON" : "Value", control, hint),
    read: () => (control.value.trim() ? parse(control.value.trim()) : null),
  };
}
