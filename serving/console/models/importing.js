// Import what is dropped or chosen: an archive or a model file as it is, and anything else as one bundle.

import { path, upload } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { ref, size } from "../common/format.js";
import { tar } from "./tar.js";
import { button, dropZone, field, notify, problem } from "../common/widgets.js";

// The server leaves litter out too. Skipping the large kinds here saves sending them.
const SKIPPED = /(^|\/)(\.git|\.venv|__pycache__|\.(mypy|pytest|ruff)_cache)(\/|$)/;

export function importer(onImported) {
  const name = h("input", { placeholder: "The bundle's own" });
  const version = h("input", { placeholder: "Its own, or the next number" });
  const status = h("div");
  let isBusy = false;

  /** `found` promises `[path, file]` pairs. */
  async function take(found) {
    if (isBusy) return notify("One import at a time: wait for this one, or cancel it.");
    isBusy = true;
    const [stop, bar, words] = [
      new AbortController(),
      h("progress", { "aria-label": "Upload" }),
      h("span", "Reading…"),
    ];
    replace(
      status,
      h(
        "div.upload",
        words,
        bar,
        button("Cancel", () => stop.abort()),
      ),
    );
    try {
      const { blob, filename } = packed((await found).filter(([place]) => !SKIPPED.test(place)));
      function onprogress({ loaded, total }) {
        bar.value = loaded / (total || 1);
        replace(
          words,
          loaded < total ? `${filename}: ${size(loaded)} of ${size(total)}` : `Checking ${filename}…`,
        );
      }
      const query = new URLSearchParams({ filename, name: name.value.trim(), version: version.value.trim() });
      stop.signal.throwIfAborted();
      const result = await upload(`${path("models")}?${query}`, blob, onprogress, stop.signal);
      notify(result.isNew ? `Imported ${ref(result.version)}.` : `${ref(result.version)} is already there.`);
      name.value = version.value = "";
      replace(status);
      await onImported(result.version);
    } catch (error) {
      replace(status, error.name !== "AbortError" && problem(error.message));
      if (name.value || version.value) naming.open = true; // They would name the next import unseen.
      if (!status.isConnected) notify(`The import failed: ${error.message}`, true);
    } finally {
      isBusy = false;
    }
  }

  function picker(label, attributes) {
    function onchange({ target }) {
      if (target.files.length)
        take([...target.files].map((file) => [file.webkitRelativePath || file.name, file]));
      target.value = "";
    }
    return h("label.button", label, h("input", { type: "file", onchange, ...attributes }));
  }

  const zone = dropZone(
    (transfer) => take(dropped(transfer)),
    h("p", h("strong", "Drop a bundle to import it")),
    h("p.muted", "A folder, a tar or zip archive, or a model file such as .onnx or .pt2."),
    h(
      "div.actions",
      picker("Choose files", { multiple: true }),
      picker("Choose a folder", { webkitdirectory: true }),
    ),
  );
  const naming = h(
    "details",
    h("summary", "Name the next import"),
    h("div.pair", field("Name", name), field("Version", version)),
  );
  return [zone, status, naming];
}

function packed(files) {
  if (!files.length) throw new Error("That holds no files.");
  const [[first, file]] = files.toSorted(([, a], [, b]) => b.size - a.size);
  if (files.length === 1 && !first.includes("/")) return { blob: file, filename: first };
  const folder = `${first.split("/")[0]}/`;
  const isOneFolder = files.every(([place]) => place.startsWith(folder));
  return { blob: tar(files), filename: isOneFolder ? folder : file.name };
}

/** The entries must be taken before the drop event ends. */
async function dropped(transfer) {
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.length) return [...transfer.files].map((file) => [file.name, file]);
  return (await Promise.all(entries.map(walk))).flat();
}

async function walk(entry) {
  if (SKIPPED.test(entry.name)) return [];
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise(entry.file.bind(entry))]];
  const [reader, children] = [entry.createReader(), []];
  for (let batch; (batch = await new Promise(reader.readEntries.bind(reader))).length;)
    children.push(...batch);
  return (await Promise.all(children.map(walk))).flat();
}
