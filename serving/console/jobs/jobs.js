// Stored predict requests: what waits, what runs, and what has a result.

import { call, get, parseExactly, path, send, withQuery } from "../common/api.js";
import { ask, tell } from "../common/dialogs.js";
import { h } from "../common/dom.js";
import { count, json, ref, size, time } from "../common/format.js";
import { listing } from "../common/listing.js";
import { badge, button, code, facts, field, notify, problem, table } from "../common/widgets.js";

const COLUMNS = ["Job", "Backend", "Status", "Owner", "Submitted", "Expires", "Size", ""];
const STATUSES = ["queued", "running", "done", "failed"];
const MAX_COUNTED = 1000;
const LONGEST_SHOWN = 100_000;

const isOpen = ({ status }) => ["queued", "running"].includes(status);

export function jobsView() {
  const options = STATUSES.map((status) => h("option", status));
  const controls = [
    field("Backend", h("input", { type: "search", name: "backend", placeholder: "Any" })),
    field("Status", h("select", { name: "status" }, h("option", { value: "" }, "Any"), options)),
  ];
  const list = listing(path("jobs"), controls, draw);
  let caller = null;

  async function refresh() {
    caller ??= await get(path("caller"));
    await list.refresh();
  }

  function draw({ jobs }, filters) {
    if (!jobs.length)
      return h("p.muted", "There are no such jobs. A job is a request that is stored, and answered later.");
    const keys = jobs.map(({ owner, id }) => `${owner} ${id}`);
    return [
      table(COLUMNS, jobs.map(row), keys),
      button("Clear all that match…", () => clear(filters, caller, refresh)),
    ];
  }

  function row(job) {
    const action = (label, run) =>
      button(label, () => run(job, refresh), { kind: label, "aria-label": `${label} ${job.id}` });
    return [
      h("code", job.id),
      h("a", { href: `#/backends/${job.backend}` }, job.backend),
      badge(job.status),
      job.owner ?? "–",
      time(job.created),
      time(job.expires),
      size(job.size),
      (caller?.role === "admin" || caller?.name === job.owner) &&
        h(
          "div.actions",
          isOpen(job) ? action("Cancel", remove) : [action("Show", showResult), action("Delete", remove)],
        ),
    ];
  }

  return { title: "Jobs", node: [h("h1", "Jobs"), list.node], refresh, every: 2000 };
}

/** Ids are unique only for one owner. */
const jobPath = ({ id, owner }) => withQuery(path("jobs", id), { owner });

async function showResult(listed) {
  const job = parseExactly(await (await send("GET", jobPath(listed))).text());
  const text = job.error ? "" : json(job.outputs ?? job.output);
  const href = URL.createObjectURL(new Blob([JSON.stringify(job)], { type: "application/json" }));
  tell(
    `Job ${job.id}`,
    facts({ Backend: job.backend, Status: badge(job.status), "Answered by": ref(job.model) }),
    job.error ? problem(job.error) : code(text.slice(0, LONGEST_SHOWN), "Result"),
    text.length > LONGEST_SHOWN && h("small", "This is only the start of it."),
    h("a", { href, download: `${job.id}.json` }, "Save the whole job as JSON"),
  ).addEventListener("close", () => URL.revokeObjectURL(href));
}

function remove(job, refresh) {
  const [verb, effect, done] = isOpen(job)
    ? ["Cancel the job", "It will get no result.", "Cancelled"]
    : ["Delete", "Its result is dropped, whether or not its client has read it.", "Deleted"];
  async function submit() {
    await send("DELETE", jobPath(job));
    notify(`${done} the job ${job.id}.`);
  }
  const describe = (each) => [each.created, isOpen(each)];
  const subject = { name: `The job ${job.id}`, shown: job, read: () => get(jobPath(job)), describe };
  ask(
    {
      title: `${verb} ${job.id}?`,
      verb,
      isDangerous: true,
      isAudited: false,
      subject,
      submit,
      onDone: refresh,
    },
    h("p", effect),
  );
}

async function clear(filters, caller, refresh) {
  const read = () => get(withQuery(path("jobs"), { ...filters, limit: MAX_COUNTED }));
  const shown = await read();
  async function submit({ reason }) {
    const { deleted } = await call("DELETE", withQuery(path("jobs"), { ...filters, reason: reason.value }));
    notify(`Cleared ${count(deleted, "job")}.`);
  }
  const describe = ({ jobs }) => jobs.map((job) => [job.owner, job.id, job.created, isOpen(job)]);
  const open = shown.jobs.filter(isOpen).length;
  ask(
    {
      title: `Clear ${shown.next ? "more than " : ""}${count(shown.jobs.length, "job")}?`,
      verb: "Clear",
      isDangerous: true,
      subject: { name: "The list of jobs", shown, read, describe },
      submit,
      onDone: refresh,
    },
    h(
      "p",
      shown.next
        ? "Those that are queued or running are cancelled, and all results are dropped."
        : `This cancels ${count(open, "job")}, and drops ${count(shown.jobs.length - open, "result")}.`,
    ),
    caller.role !== "admin" &&
      h("p", `Of these, only the jobs of ${caller.name} are cleared, as it is no admin.`),
  );
}
