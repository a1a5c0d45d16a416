// Files that the page makes for the user to save.

import { button, saveAs } from "../common/widgets.js";

export function downloadButton(label, name, content) {
  // With any other type, the browser may add an ending to the name.
  return button(label, () => saveAs(name, new Blob([content], { type: "application/octet-stream" })));
}

/** A browser renames a second download of one name, and a command would then read the first. */
export function namedByContent(stem, text) {
  let hash = 0;
  for (let index = 0; index < text.length; index++) hash = (Math.imul(hash, 31) + text.charCodeAt(index)) | 0;
  return `${stem}-${(hash >>> 0).toString(36)}`;
}
