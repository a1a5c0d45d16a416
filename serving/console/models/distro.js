// Edit a version's threshold and mapping.

import { call, get, path } from "../common/api.js";
import { ask } from "../common/dialogs.js";
import { h } from "../common/dom.js";
import { ref } from "../common/format.js";
import { choice, field, head, notify, warning } from "../common/widgets.js";
import { editsSince, subjectOf, versionPath } from "./version.js";

export async function editDistro(listed, refresh) {
  const [version, { backends }] = await Promise.all([get(versionPath(listed)), get(path("backends"))]);
  const { labels } = version;
  const editor = labels.length ? byLabel(version) : withoutLabels(version);
  const seen = cellsOf(version);
  const nameOf = (key) => {
    const [kind, index] = key.split(" ");
    return labels.length ? `the ${kind} of ${labels[index]}` : "the threshold";
  };
  async function submit({ reason }, current) {
    const theirs = cellsOf(current);
    const edits = editsSince(seen, editor.read(), theirs, nameOf);
    if (!Object.keys(edits).length) return notify("Nothing was changed.");
    const body = { ...distroOf({ ...theirs, ...edits }, labels), if_disthash: current.disthash };
    await call("PATCH", versionPath(version), { ...body, reason: reason.value });
    notify(await savedNotice(version));
  }
  const { text, isSure } = effectOn(version, backends);
  ask(
    {
      title: `Tune ${ref(version)}`,
      verb: "Save",
      isEditor: true,
      subject: subjectOf(version),
      submit,
      onDone: refresh,
    },
    editor.node,
    rawScoresChoice(editor.thresholds),
    isSure ? h("p", text) : warning(text),
  );
}

/** The backends may have changed since the dialog was opened. */
async function savedNotice(version) {
  const listing = await get(path("backends")).catch(() => null);
  return listing ? `Saved. ${effectOn(version, listing.backends).text}` : "Saved.";
}

/** Only a loaded backend knows whether its runtime applies a distro. */
function effectOn(version, backends) {
  const running = backends.filter(({ model }) => ref(model) === ref(version));
  const ids = (applies) =>
    running
      .filter((each) => each.applies_distro === applies)
      .map(({ id }) => id)
      .join(", ");
  const ownCode = "unless the bundle's own code reads context.threshold or context.mapping";
  const sentences = [
    ids(true) && `On ${ids(true)}, this holds from the next request on.`,
    ids(false) && `On ${ids(false)}, this changes no answer, ${ownCode}.`,
  ].filter(Boolean);
  const isTried = backends.some(({ candidate }) => ref(candidate) === ref(version));
  const state = isTried
    ? "This version is a candidate, and active nowhere"
    : "No backend has loaded this version";
  const unknown = `${state}. Built-in classifiers and detectors apply this; other models ignore it, ${ownCode}.`;
  return { text: sentences.join(" ") || unknown, isSure: Boolean(ids(true)) && !ids(false) };
}

// The distro as cells that are edited one by one: "threshold 0", "name 0" and so on. They go by a label's
// position, as two labels may be alike.

function cellsOf({ labels, threshold, mapping }) {
  if (!labels.length) return { "threshold 0": threshold ?? 0 };
  return Object.fromEntries(
    labels.flatMap((label, index) => [
      [`threshold ${index}`, threshold?.[index] ?? 0],
      [`name ${index}`, mapping?.[index] ?? label],
    ]),
  );
}

function distroOf(cells, labels) {
  if (!labels.length) return { threshold: cells["threshold 0"] || null };
  const [thresholds, names] = ["threshold", "name"].map((kind) =>
    labels.map((_, index) => cells[`${kind} ${index}`]),
  );
  return {
    threshold: thresholds.some(Boolean) ? thresholds : null,
    mapping: names.some((name, index) => name !== labels[index]) ? names : null,
  };
}

const amount = (value, more) => h("input", { type: "number", step: "any", value, placeholder: "0", ...more });

/** Thresholds lie between 0 and 1, unless this is chosen. */
function rawScoresChoice(thresholds) {
  const isRaw = thresholds.some(({ value }) => value < 0 || value > 1);
  function bound() {
    const [min, max] = node.control.checked ? ["", ""] : [0, 1];
    for (const input of thresholds) Object.assign(input, { min, max });
  }
  const node = choice("Its scores are not between 0 and 1", {
    type: "checkbox",
    checked: isRaw,
    onchange: bound,
  });
  bound();
  return node;
}

function withoutLabels({ threshold }) {
  const input = amount(threshold);
  return {
    node: field("Threshold", input, "It has no labels, so there are no names to change."),
    thresholds: [input],
    read: () => ({ "threshold 0": +input.value }),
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
  const read = () =>
    cellsOf({
      labels,
      threshold: rows.map(({ least }) => +least.value),
      mapping: rows.map(({ name, label }) => name.value || label),
    });
  // The browser cannot point at a wrong threshold in a row that is filtered out.
  for (const { least, node } of rows) least.oninvalid = () => void (node.hidden = false);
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
        "table.labels-table",
        head(["Label", "Threshold", "Shown as"]),
        h(
          "tbody",
          rows.map((row) => row.node),
        ),
      ),
    ),
  ];
  return { node, thresholds: rows.map(({ least }) => least), read };
}
