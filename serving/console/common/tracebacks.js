// Link an error to its traceback, and find that among the lines of a backend's log.

import { withQuery } from "./api.js";
import { h } from "./dom.js";

// In ms. A line gets its time only when the server reads it, and an answer's Date may be about 2 s behind.
const CLOCK_TOLERANCE = 3000;
const EXCEPTION = /Traceback \(most recent call last\)/;
const CRASH = /Fatal Python error/;
const REQUEST_ID_PREFIX = /^\[(?!example-\d+\])/; // Not an example's: those run as part of a load.

/** By what failed: a request, its worker, a switch's checks or a load. Each finds a traceback's first line. */
const SEARCHES = {
  request: (lines, { request }) =>
    lines.find(({ text }) => text.startsWith(`[${request}]`) && EXCEPTION.test(text)),
  crash: (lines, query) =>
    SEARCHES.request(lines, query) ?? tracebackStarts(lines, query).findLast(({ text }) => CRASH.test(text)),
  check: (lines, query) =>
    tracebackStarts(lines, query).find(({ pid }) => !query.ignoredPids?.split(",").includes(`${pid}`)),
  load: (lines, query) => tracebackStarts(lines, query).findLast(({ text }) => !REQUEST_ID_PREFIX.test(text)),
};

const tracebackStarts = (lines, { since, until }) =>
  lines.filter(
    ({ time, text }) =>
      time >= since && (!until || time <= until) && (EXCEPTION.test(text) || CRASH.test(text)),
  );

export const shifted = (time, ms) => new Date(Date.parse(time) + ms).toJSON();

/**
 * To the log of the backend that is shown. `find` names one of the searches. `request` is the id of the one
 * that failed. `since` and `until` are the server's times, between which the fault happened.
 * `ignoredPids` lists the workers that had no part in it.
 */
export function tracebackLink(find, { request, since, until, ignoredPids }) {
  const [backend] = location.hash.match(/^#\/backends\/[^/?]+/) ?? [];
  const query = { find, request, since, until: until && shifted(until, CLOCK_TOLERANCE), ignoredPids };
  return backend && h("a.traceback", { href: withQuery(`${backend}/logs`, query) }, "Show it in the logs");
}

/** What the link that led to this page asks for, if one did. */
export function soughtTraceback() {
  const query = Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));
  return Object.hasOwn(SEARCHES, query.find) ? query : null;
}

/** The index of its first line, or -1. */
export const startOfTraceback = (lines, sought) => lines.indexOf(SEARCHES[sought.find](lines, sought));
