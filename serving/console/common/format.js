// Values as people read them.

export const ref = (version) => (version ? `${version.name}:${version.version}` : null);
export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : 0 });
export const percent = (share) => `${(100 * share).toLocaleString("en", { maximumFractionDigits: 2 })}%`;
export const score = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });
export const signed = (value) =>
  value.toLocaleString("en", { maximumSignificantDigits: 3, signDisplay: "exceptZero" });
export const duration = (ms) => (ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`);
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const shortDigest = (digest) => digest.slice(7, 19);

export function size(bytes) {
  const step = Math.min(4, Math.floor(Math.log10(bytes || 1) / 3));
  return `${number(bytes / 1000 ** step)} ${["B", "kB", "MB", "GB", "TB"][step]}`;
}

/** In the units of the server's own messages about memory. */
export const memory = (bytes) =>
  bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${number(bytes / 2 ** 30)} GiB`;

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export function time(iso) {
  const date = new Date(iso);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(
    [],
    isToday ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" },
  );
}

/** Indented JSON, with each list of numbers on one line. */
export function json(value) {
  return JSON.stringify(value, null, 2).replace(/\[\n[-+\d.e,\s]+\]/g, (list) =>
    list.replace(/\s+/g, "").replaceAll(",", ", "),
  );
}

/** One word for a POSIX shell, whatever it holds. */
export function quoted(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
}
