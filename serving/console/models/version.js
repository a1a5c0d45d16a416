// What the dialogs that act on one version share.

import { get, path } from "../common/api.js";
import { ref } from "../common/format.js";

export const versionPath = ({ name, version }) => path("models", name, version);

/** A version may be deleted, and its name given to other content. */
export function subjectOf(shown, read = get) {
  return { name: ref(shown), shown, read: () => read(versionPath(shown)), describe: ({ digest }) => digest };
}

/**
 * The keys that were edited from `seen` to `mine`, with their new values, or null where one was removed.
 * Someone else may have made `theirs` of it meanwhile, and their edits of other keys are no obstacle. An edit
 * of the same key is thrown as an error, once: it then counts as seen.
 */
export function editsSince(seen, mine, theirs, nameOf) {
  const text = (values, key) => (Object.hasOwn(values, key) ? JSON.stringify(values[key]) : "null");
  const differ = (a, b) => (key) => text(a, key) !== text(b, key);
  const edited = Object.keys({ ...seen, ...mine }).filter(differ(seen, mine));
  const clashes = edited.filter(differ(seen, theirs)).filter(differ(mine, theirs));
  if (clashes.length) {
    for (const key of clashes) seen[key] = theirs[key] ?? null;
    const changes = clashes.map((key) => `${nameOf(key)} to ${text(theirs, key)}`).join(", ");
    throw new Error(`Nothing was saved: someone else has set ${changes}. Save again to replace that.`);
  }
  return Object.fromEntries(edited.map((key) => [key, Object.hasOwn(mine, key) ? mine[key] : null]));
}
