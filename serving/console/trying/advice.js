// The server's errors name a request's keys. Here they name the page's fields.

import { OTHERS } from "./parameters.js";

/** `labels` has each field's label, by the key that it fills. */
export function inFieldNames(message, labels) {
  const labelOf = (name) => `“${labels.get(name)}”`;
  const mention = /\bparameters\.(\w+)|["`](\w+)["`]|\b([a-z]+_[a-z_]+)\b/g;
  return message
    .replace(/set parameters\.truncate to true|allow truncate/, () =>
      labels.has("truncate") ? `tick ${labelOf("truncate")}` : `put {"truncate": true} in “${OTHERS}”`,
    )
    .replace(/, such as \["urgent", "spam"\]$/, "")
    .replace(mention, (words, dotted, inQuotes, bare) => {
      const name = dotted ?? inQuotes ?? bare;
      if (labels.has(name)) return labelOf(name);
      return dotted ? `${name} in “${OTHERS}”` : words;
    });
}
