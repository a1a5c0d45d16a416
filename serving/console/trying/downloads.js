// Files that the page makes for the user to save.

import { h } from "../common/dom.js";
import { button } from "../common/widgets.js";

const REVOKE_AFTER_MS = 60_000;

export function downloadButton(label, name, content) {
  return button(label, () => {
    // With any other type, the browser may add an ending to the name.
    const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), REVOKE_AFTER_MS);
  });
}

/** A browser renames a second download of one name, and a command would then read the first. */
export function namedByContent(stem, text) {
  let hash = 0;
  for (let index = 0; index < text.length; index++) hash = (Math.imul(hash, 31) + text.charCodeAt(index)) | 0;
  return `${stem}-${(hash >>> 0).toString(36)}`;
}
