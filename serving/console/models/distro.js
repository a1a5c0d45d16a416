// Edit a version's threshold and mapping.

import { call, get, path } from "../common/api.js";
import { h } from "../common/dom.js";
import { ref } from "../common/format.js";
import { ask, field, notify } from "../common/widgets.js";

export async function editDistro(listed, refresh) {
  const url = path("models", listed.name, listed.version);
  const version = await get(url);
  const editor = version.labels.length ? byLabel(version) : withoutLabels(version);
  const before = editor.read();
  async function submit() {
    // Only what was edited, so that someone else's change to the other stays.
    const edited = ([key, value]) => JSON.stringify(value) !== JSON.stringify(before[key]);
    await call("PATCH", url, Object.fromEntries(Object.entries(editor.read()).filter(edited)));
    notify(`Saved. Backends that run ${ref(version)} follow at once.`);
    await refresh();
  }
  ask({ title: `Tune ${ref(version)}`, verb: "Save", submit }, editor.node);
}

const amount = (value, more) => h("input", { type: "number", step: "any", value, placeholder: "0", ...more });

function withoutLabels({ threshold }) {
  const input = amount(threshold);
  const hint = "It has no labels, so there is no mapping. Its handler reads this as context.threshold.";
  return {
    node: field("Threshold", input, hint),
    read: () => ({ threshold: input.value ? +input.value : null }),
  };
}

function byLabel({ labels, threshold, mapping }) {
  const rows = labels.map((label, index) => {
    const least = amount(threshold?.[index] || null, { "aria-label": `Threshold of ${label}` });
    const value = mapping && mapping[index] !== label ? mapping[index] : null;
    const name = h("input", { value, placeholder: label, "aria-label": `Name of ${label}` });
    return {
      label,
      least,
      name,
      node: h("tr", h("th", { scope: "row" }, label), h("td", least), h("td", name)),
    };
  });
  function find({ target }) {
    for (const { label, node } of rows)
      node.hidden = !label.toLowerCase().includes(target.value.toLowerCase());
  }
  function setAll({ target }) {
    for (const { least, node } of rows) if (!node.hidden) least.value = target.value;
  }
  // Lists, not tables by label: two labels may be alike.
  const read = () => ({
    threshold: rows.some(({ least }) => least.value) ? rows.map(({ least }) => +least.value) : null,
    mapping: rows.some(({ name }) => name.value) ? rows.map(({ name, label }) => name.value || label) : null,
  });
  const heads = ["Label", "Threshold", "Shown as"].map((name) => h("th", { scope: "col" }, name));
  const node = [
    h("p.muted", "Scores below a label's threshold are left out of answers. The rest are renamed."),
    h(
      "div.pair",
      field("Find a label", h("input", { type: "search", oninput: find })),
      field("Set every listed threshold", amount(null, { oninput: setAll })),
    ),
    h(
      "div.scroll",
      h(
        "table",
        h("thead", h("tr", heads)),
        h(
          "tbody",
          rows.map((row) => row.node),
        ),
      ),
    ),
  ];
  return { node, read };
}
