// Line charts of a backend's recent history.

import { h } from "../common/dom.js";
import { duration, number } from "../common/format.js";
import { LONGEST } from "./metrics.js";

const perSecond = (rate) => `${number(rate)}/s`;

export function charts(points) {
  return h(
    "div.charts",
    chart("Requests", points, { requests: "" }, perSecond),
    chart("Latency", points, { mean: "mean ", p95: "p95 ≈ " }, duration),
    chart("Errors", points, { errors: "" }, perSecond),
  );
}

export function sparkline(points) {
  const { x, y } = scales(points, ["requests"]);
  return h("svg.spark", { ...CANVAS, "aria-hidden": "true" }, line(points, "requests", x, y));
}

const CANVAS = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };

function chart(title, points, series, format) {
  const keys = Object.keys(series);
  const { x, y, top, span } = scales(points, keys);
  const latest = points.at(-1) ?? {};
  const readings = keys.map((key) =>
    h(
      `span.reading.${key}${latest[key] ? ".some" : ""}`,
      h("small", series[key]),
      latest[key] == null ? "–" : format(latest[key]),
    ),
  );
  const switches = points.filter((each, index) => index && each.model !== points[index - 1].model);
  const lastAt = x(switches.at(-1)?.time);
  const version = `version ${latest.model?.split(":")[1].slice(0, 8)}`;
  return h(
    "figure.card.chart",
    h("figcaption", h("h2", title), readings),
    h(
      "svg.labels",
      h("text.muted", { y: 13 }, format(top)),
      lastAt > 35 && h("text.switched", { x: `${lastAt}%`, y: 13 }, `to ${version}`),
    ),
    h(
      "svg",
      { ...CANVAS, role: "img", "aria-label": `${title} over time` },
      [0, 50, 100].map((at) => h("line.grid", { x1: 0, x2: 100, y1: at, y2: at })),
      switches.map(({ time }) => h("line.switched", { x1: x(time), x2: x(time), y1: 0, y2: 100 })),
      keys.map((key) => line(points, key, x, y)),
    ),
    h("div.axis", h("small", `${Math.round(span / 60_000)} min ago`), h("small", "now")),
  );
}

function scales(points, keys) {
  const end = points.at(-1)?.time ?? 0;
  const span =
    [1, 2, 5].map((minutes) => 60_000 * minutes).find((ms) => !(end - points[0]?.time > ms)) ?? LONGEST;
  const highest = Math.max(1, ...points.flatMap((each) => keys.map((key) => each[key] ?? 0)));
  const unit = 10 ** Math.floor(Math.log10(highest));
  const top = unit * [1, 2, 5, 10].find((step) => step * unit >= highest);
  return {
    top,
    span,
    x: (time) => 100 - (100 * (end - time)) / span,
    y: (value) => 100 - (100 * value) / top,
  };
}

/** It breaks where there is no value. A point on its own shows as a dot. */
function line(points, key, x, y) {
  const steps = points.map((each, index) => {
    if (each[key] == null) return "";
    const at = `${x(each.time).toFixed(2)} ${y(each[key]).toFixed(2)}`;
    return points[index - 1]?.[key] == null ? `M${at}h0` : `L${at}`;
  });
  return h(`path.${key}`, { d: steps.join("") });
}
