// Reads /metrics, and turns its counters into rates. The history begins when the page is opened.

import { send } from "../common/api.js";

export const LONGEST = 10 * 60_000;

const LINE = /^modelbay_(requests_total|request_duration_seconds_\w+|backend_ready)\{(.*)\} (\S+)$/gm;
const histories = new Map();
let last = null;

/** Points, oldest first: `{time, model, requests, errors, mean, p95}`, per second and in ms. */
export const history = (backend) => histories.get(backend) ?? [];

export async function sample() {
  const text = await (await send("GET", "metrics")).text();
  const now = { time: Date.now(), values: new Map() };
  const totals = new Map();
  for (const [, name, labelText, value] of text.matchAll(LINE)) {
    // Ids, names and codes hold no quotes.
    const labels = Object.fromEntries(
      [...labelText.matchAll(/(\w+)="([^"]*)"/g)].map((each) => each.slice(1)),
    );
    const before = last?.values.get(name + labelText) ?? 0;
    const added = value < before ? +value : value - before; // A counter that fell has started again.
    now.values.set(name + labelText, +value);
    if (!totals.has(labels.backend))
      totals.set(labels.backend, { all: 0, errors: 0, seconds: 0, buckets: {} });
    const total = totals.get(labels.backend);
    if (name === "backend_ready") total.model = `${labels.model}:${labels.version}`;
    if (name.endsWith("_sum")) total.seconds += added;
    if (name.endsWith("_bucket")) total.buckets[labels.le] = (total.buckets[labels.le] ?? 0) + added;
    if (name === "requests_total") {
      total.all += added;
      if (!["ok", "cancelled"].includes(labels.code)) total.errors += added;
    }
  }
  for (const backend of histories.keys()) if (!totals.has(backend)) histories.delete(backend);
  for (const [backend, total] of last ? totals : []) {
    const recent = history(backend).filter((each) => each.time > now.time - LONGEST);
    histories.set(backend, [...recent, point(total, now.time, (now.time - last.time) / 1000)]);
  }
  last = now;
}

function point({ model, all, errors, seconds, buckets }, time, elapsed) {
  const answered = buckets["+Inf"];
  const latency = answered ? { mean: (1000 * seconds) / answered, p95: 1000 * quantile(buckets, 0.95) } : {};
  return { time, model, requests: all / elapsed, errors: errors / elapsed, ...latency };
}

/** As Prometheus estimates it: evenly spread within a bucket. */
function quantile(buckets, share) {
  const rank = share * buckets["+Inf"];
  const bounds = Object.keys(buckets)
    .filter(isFinite)
    .sort((a, b) => a - b);
  let [lower, below] = [0, 0];
  for (const bound of bounds) {
    if (buckets[bound] >= rank) return lower + ((bound - lower) * (rank - below)) / (buckets[bound] - below);
    [lower, below] = [+bound, buckets[bound]];
  }
  return lower;
}
