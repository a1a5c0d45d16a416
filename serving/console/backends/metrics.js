// Reads /metrics, and turns its counters into rates. The history begins when the page is opened.

import { send } from "../common/api.js";

export const LONGEST = 10 * 60_000;

const LINE =
  /^modelbay_(requests_total|fallbacks_total|request_duration_seconds_\w+|backend_ready)\{(.*)\} (\S+)$/gm;
// The latest requests are at least this many, and at least those of this long.
const [FEW_REQUESTS, FEW_SECONDS] = [20, 10];

const histories = new Map();
const outcomes = new Map();
let last = null;

/** Points, oldest first: `{time, model, requests, errors, mean, p95}`, per second and in ms. */
export const history = (backend) => histories.get(backend) ?? [];

/** How a backend's latest requests went, since its version last changed: `{all, errors, commonestError}`. */
export function latestOutcomes(backend) {
  const codes = {};
  let all = 0;
  for (const { time, counts, isBeforeOpening } of (outcomes.get(backend) ?? []).toReversed()) {
    const isEnough = all >= FEW_REQUESTS && time < last.time - FEW_SECONDS * 1000;
    const wouldDrown = isBeforeOpening && all > 0 && sum(Object.values(counts)) > 5 * FEW_REQUESTS;
    if (isEnough || wouldDrown) break;
    for (const [code, count] of Object.entries(counts)) codes[code] = (codes[code] ?? 0) + count;
    all = sum(Object.values(codes));
  }
  const failed = Object.entries(codes).filter(([code]) => isError(code));
  const [commonestError] = failed.toSorted(([, a], [, b]) => b - a)[0] ?? [];
  return { all, errors: sum(failed.map(([, count]) => count)), commonestError };
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const isError = (code) => !["ok", "cancelled"].includes(code);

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
      totals.set(labels.backend, { all: 0, errors: 0, seconds: 0, buckets: {}, series: [] });
    const total = totals.get(labels.backend);
    if (name === "backend_ready") total.model = `${labels.model}:${labels.version}`;
    if (name.endsWith("_sum")) total.seconds += added;
    if (name.endsWith("_bucket")) total.buckets[labels.le] = (total.buckets[labels.le] ?? 0) + added;
    if (name === "requests_total") {
      total.all += added;
      if (isError(labels.code)) total.errors += added;
    }
    if (labels.code && added) {
      // The client of a request that fell back got the old version's result, which has its own count.
      const toClients = name === "fallbacks_total" ? -added : added;
      total.series.push({ model: `${labels.model}:${labels.version}`, code: labels.code, toClients });
    }
  }
  for (const known of [histories, outcomes]) {
    for (const backend of known.keys()) if (!totals.has(backend)) known.delete(backend);
  }
  for (const [backend, total] of totals) addOutcomes(backend, total, now.time);
  for (const [backend, total] of last ? totals : []) {
    const recent = history(backend).filter((each) => each.time > now.time - LONGEST);
    histories.set(backend, [...recent, point(total, now.time, (now.time - last.time) / 1000)]);
  }
  last = now;
}

/** The first sample has all requests since the server started. Of those, only the active version's count. */
function addOutcomes(backend, { model, series }, time) {
  const isBeforeOpening = !last;
  const earlier = outcomes.get(backend) ?? [];
  const isSameVersion = earlier.at(-1)?.model === model;
  const counts = {};
  for (const each of series) {
    if (each.model === model || isSameVersion) counts[each.code] = (counts[each.code] ?? 0) + each.toClients;
  }
  const kept = isSameVersion ? earlier.filter((each) => each.time > time - LONGEST) : [];
  outcomes.set(backend, [...kept, { time, model, counts, isBeforeOpening }]);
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
