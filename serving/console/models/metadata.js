// A version's metadata: its owner's notes, such as the run and the commit.

import { call, getVerbatim, parseVerbatim } from "../common/api.js";
import { ask } from "../common/dialogs.js";
import { h } from "../common/dom.js";
import { asText, json, ref } from "../common/format.js";
import { facts, field, notify, parsed } from "../common/widgets.js";
import { editsSince, subjectOf, versionPath } from "./version.js";

const FEW = 3;

export function metadataFacts({ metadata }) {
  const entries = Object.entries(metadata).map(([key, value]) => [key, asText(value)]);
  return entries.length > 0 && [h("h3", "Metadata"), facts(Object.fromEntries(entries))];
}

/** The first few keys, for a table's cell. */
export function metadataLines({ metadata }) {
  const lines = Object.entries(metadata).map(([key, value]) => `${key}: ${asText(value)}`);
  if (!lines.length) return "–";
  const few = lines.slice(0, FEW).map((line) => h("small", { title: line }, line));
  return h("div.lines", few, lines.length > FEW && h("small", `and ${lines.length - FEW} more`));
}

export async function editMetadata(listed, refresh) {
  const version = await getVerbatim(versionPath(listed));
  const seen = { ...version.metadata };
  const text = h("textarea.mono", { rows: 10, spellcheck: "false" }, json(seen));
  async function submit({ reason }, current) {
    const typed = text.value.trim() || "{}";
    parsed(typed, "The metadata");
    const metadata = editsSince(seen, parseVerbatim(typed), current.metadata, JSON.stringify);
    if (!Object.keys(metadata).length) return notify("Nothing was changed.");
    await call("PATCH", versionPath(version), { metadata, reason: reason.value });
    notify(`Saved the metadata of ${ref(version)}.`);
  }
  ask(
    {
      title: `Annotate ${ref(version)}`,
      verb: "Save",
      isEditor: true,
      subject: subjectOf(version, getVerbatim),
      submit,
      onDone: refresh,
    },
    field(
      "Metadata, as JSON",
      text,
      `Notes such as {"run": "a7", "f1": 0.91}. They change no answer and no digest.`,
    ),
  );
}
