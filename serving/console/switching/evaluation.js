// How two versions scored on a backend's evaluation set.

import { h } from "../common/dom.js";
import { number, percent, score, signed } from "../common/format.js";
import { answerTable, reasonBeyond, VERSIONS } from "./reports.js";
import { badge, card, facts, scrolling, sides, warning } from "../common/widgets.js";

export function evaluationReport(evaluation, outcome) {
  const { status, reason, conclusive, warnings } = evaluation;
  return card(
    ["Evaluation ", badge(status), conclusive === false && [" ", h("span.badge.busy", "too small to tell")]],
    reasonBeyond(outcome, reason),
    evaluation.candidate != null && scores(evaluation),
    warnings.map((text) => warning(text)),
    changedRows("Rows that got worse", evaluation.regressions, evaluation.regressed),
    byLabel(evaluation.labels),
    evaluation.improvements.length > 0 &&
      h(
        "details",
        h("summary", "What improved"),
        changedRows("Rows that got better", evaluation.improvements, evaluation.improved),
      ),
  );
}

function scores({ metric, rows, active, candidate, difference, interval, ...evaluation }) {
  const isCompared = active != null;
  return facts({
    Metric: `${metric}, ${evaluation.higher_is_better ? "higher" : "lower"} is better`,
    "Old score": isCompared ? score(active) : "Not scored",
    "New score": score(candidate),
    Difference: isCompared ? change(difference, evaluation.higher_is_better) : null,
    "95% interval": interval?.map(signed).join(" to "),
    Rows: number(rows),
    "Rows changed": isCompared
      ? `${number(evaluation.regressed)} worse, ${number(evaluation.improved)} better`
      : null,
    "Rows it failed": evaluation.failed ? number(evaluation.failed) : null,
  });
}

function change(difference, isHigherBetter) {
  if (difference === 0) return "None";
  const isBetter = isHigherBetter ? difference > 0 : difference < 0;
  return h(
    isBetter ? "span.toned.good" : "span.toned.bad",
    `${signed(difference)}, ${isBetter ? "better" : "worse"}`,
  );
}

function changedRows(title, rows, total) {
  const cells = rows.map((each) => [each.row, each.input, each.expected, each.active ?? "–", each.candidate]);
  return answerTable(title, ["Row", "Input", "Expected"], cells, total);
}

function byLabel(labels) {
  if (!labels.length) return null;
  const title = "Right answers by label";
  const share = (value) => (value == null ? "–" : percent(value));
  const rows = labels.map((each) => [
    each.label,
    number(each.rows),
    share(each.active),
    share(each.candidate),
  ]);
  return h(
    "div.by-label",
    { "data-key": title },
    h("h3", title),
    scrolling(title, sides(["Label", "Rows", ...VERSIONS], rows)),
  );
}
