// Follow a dry run, or the scoring of a set, and call it off.

import { call, path } from "../common/api.js";
import { h } from "../common/dom.js";
import { number } from "../common/format.js";
import { button, card } from "../common/widgets.js";

/** Whether a dry run is under way, whoever began it, given that no change is. `rollout` never shows one. */
export function isComparing({ progress }, events) {
  const last = events.at(-1);
  return progress != null || (last?.kind === "compare" && last.state === "Loading");
}

/** Null unless there is a dry run, or a change that is being scored or is about to be. */
export function checkingCard({ id, state, rollout, evaluation, progress }, isDryRun) {
  const isSwitching = rollout.status === "in_progress" && rollout.kind === "switch";
  if (!(isDryRun || progress || (isSwitching && evaluation && state === "Loading"))) return null;
  const label = progress
    ? `Scoring ${progress.model}: ${number(progress.done)} of ${number(progress.total)} rows`
    : "Loading and checking the new version";
  // Never a rollback: during a dry run, that steps back from the active version.
  const cancel = () => call("POST", path("backends", id, "cancel"));
  return card(
    isDryRun ? "Comparing" : "Checking",
    h("p", label),
    h(
      "div.upload",
      h("progress", { "aria-label": label, value: progress?.done, max: progress?.total }),
      button("Cancel", cancel),
    ),
  );
}
