// What a backend will judge its next switch by: its policy, its evaluation set and its recent requests.

import { h } from "../common/dom.js";
import { count, number, percent, quoted, score } from "../common/format.js";
import { card, facts, warning } from "../common/widgets.js";

const setCommand = (id) => h("code", `modelbay evaluation ${quoted(id)} FILE`);

export function safeguardsCard({ id, policy, evaluation, sample }) {
  return card(
    "What a switch is judged by",
    facts({
      "Evaluation set": evaluation ? describeSet(evaluation) : "None",
      "Recent requests": sample ? `${number(sample)} to replay` : "None",
    }),
    h("h3", "Policy for a new version"),
    h(
      "ul.rules",
      { "aria-label": "Policy" },
      rulesInForce(policy, evaluation).map((rule) => h("li", rule)),
    ),
    h(
      "small",
      "Change the policy under ",
      h("a", { href: `#/backends/${id}/settings` }, "Settings"),
      ", and the set with ",
      setCommand(id),
      ".",
    ),
  );
}

/** A warning, if a switch would have no inputs to try the new version on. */
export function evidenceWarning({ id, policy, evaluation, sample }) {
  if (evaluation || sample) return null;
  const outcome = policy.require_evidence
    ? "The policy requires evidence, so a switch will be refused."
    : "A version that gives wrong answers would pass.";
  return warning(
    h("strong", "There is nothing to judge a new version by:"),
    ` no evaluation set, and no recent requests to replay. ${outcome} Add a set with `,
    setCommand(id),
    ".",
  );
}

function describeSet({ rows, labels, metric }) {
  return `${count(rows, "row")}${labels ? ` with ${count(labels, "label")}` : ""}, scored by ${metric}`;
}

function rulesInForce(policy, evaluation) {
  const metric = evaluation?.metric;
  const rules = [];
  if (policy.min_score != null) {
    rules.push(
      metric
        ? `Its ${metric} must be ${policy.min_score} or better.`
        : `Its score must be ${policy.min_score} or better, which cannot be checked without a set.`,
    );
  }
  if (metric) rules.push(describeDrop(evaluation, policy.max_score_drop));
  if (policy.min_agreement) {
    const waiver = metric ? ", unless the evaluation passes" : "";
    rules.push(
      `At least ${percent(policy.min_agreement)} of its answers must match the old version's${waiver}.`,
    );
  }
  if (policy.max_latency_ratio)
    rules.push(`It may take at most ${policy.max_latency_ratio} times as long as the old version.`);
  if (policy.probation) rules.push(`Every switch has at least ${number(policy.probation)} s of probation.`);
  rules.push(
    `A canary or a probation is rolled back once the new version alone fails ${policy.max_failures} of its last 100 requests.`,
  );
  if (policy.require_evidence)
    rules.push("A switch is refused if there is nothing to judge it by, or a limit cannot be checked.");
  if (policy.keep_sample) rules.push("Recent requests are kept on disk, to replay after a restart.");
  return rules;
}

function describeDrop({ metric, higher_is_better }, drop) {
  if (!drop) return `Its ${metric} may be no worse than the old version's.`;
  const margin = higher_is_better ? `${score(drop)} below` : `${percent(drop)} above`;
  return `Its ${metric} may be at most ${margin} the old version's.`;
}
