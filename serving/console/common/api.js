// Calls to the public API. Paths are relative, so the console works under any prefix.

import { quoted } from "./format.js";

export const LONGEST_INLINE = 4000;
export const base = new URL("../..", import.meta.url).href;
export const path = (...parts) => `api/v1/${parts.map(encodeURIComponent).join("/")}`;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Several servers may share one host, under different prefixes.
const KEY = `modelbay token for ${base}`;
export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => (value ? sessionStorage.setItem(KEY, value) : sessionStorage.removeItem(KEY)),
};

const authorization = () => (token.get() ? { Authorization: `Bearer ${token.get()}` } : {});
const unreachable = () => new Error("The server does not answer.");

function failure(status, text) {
  let error;
  try {
    error = JSON.parse(text).error;
  } catch {
    // A proxy's own page.
  }
  if (error?.code === "unauthorized") dispatchEvent(new CustomEvent("token-refused"));
  const message = error?.message ?? `The answer was ${status}, from something in front of the server.`;
  return Object.assign(new Error(message), { code: error?.code, param: error?.param });
}

/** `body` is JSON as text, or a form. */
export async function send(method, url, body, signal) {
  const headers = {
    ...authorization(),
    ...(typeof body === "string" && { "Content-Type": "application/json" }),
  };
  const sent = Date.now();
  const reply = await fetch(base + url, { method, headers, body, signal, cache: "no-store" }).catch(
    (error) => {
      throw error.name === "AbortError" ? error : unreachable();
    },
  );
  if (reply.ok) return reply;
  // When it was sent and answered, by the server's clock, of which the header has only whole seconds.
  const answered = Date.parse(reply.headers.get("Date"));
  const [since, until] = [answered - (Date.now() - sent), answered].map((ms) => new Date(ms).toJSON());
  const logged = { request: reply.headers.get("X-Request-Id"), since, until };
  throw Object.assign(failure(reply.status, await reply.text()), { logged });
}

export const call = async (method, url, body) =>
  (await send(method, url, body && JSON.stringify(body))).json();
export const get = (url) => call("GET", url);
export const getVerbatim = async (url) => parseVerbatim(await (await send("GET", url)).text());

/** Arguments that are null or empty are left out. */
export function withQuery(url, query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${url}?${new URLSearchParams(given)}` : url;
}

/** As JSON.parse, but every number will be written back as it came: to Python, 1.0 is not 1. */
export function parseVerbatim(text) {
  const keep = (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value);
  return JSON.parse(text, JSON.rawJSON && text.length < 1e6 ? keep : undefined);
}

/** As JSON.parse, but a whole number that a double cannot hold keeps its digits. */
export function parseExactly(text) {
  const isLong = (value, source) => !Number.isSafeInteger(value) && /^-?\d+$/.test(source);
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) => (isLong(value, source) ? JSON.rawJSON(source) : value));
}

/** The events of a stream from a /v1 route. */
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The stream broke off.");
}

/** Not fetch, which does not report an upload's progress. */
export function upload(url, blob, { requestId, onprogress, signal }) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", base + url);
    const headers = {
      ...authorization(),
      "Content-Type": "application/octet-stream",
      "X-Request-Id": requestId,
    };
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    request.upload.onprogress = onprogress;
    request.onabort = () => reject(signal.reason);
    request.onerror = () =>
      reject(new Error("The upload broke off. It may be too large, or the server away."));
    request.onload = () =>
      request.status < 300
        ? resolve({ version: JSON.parse(request.responseText), isNew: request.status === 201 })
        : reject(failure(request.status, request.responseText));
    signal.onabort = () => request.abort();
    request.send(blob);
  });
}

export function curl(url, ...words) {
  const header = token.get() ? [`-H "Authorization: Bearer $MODELBAY_TOKEN"`] : [];
  return [`curl ${quoted(base + url)}`, ...header, words.map(quoted).join(" ")]
    .filter(Boolean)
    .join(" \\\n  ");
}
