// Named keys: list, add and revoke them.

import { call, get, path, token } from "../common/api.js";
import { ask, tell } from "../common/dialogs.js";
import { h, patch } from "../common/dom.js";
import { time } from "../common/format.js";
import { button, card, choice, command, field, notify, table, warning } from "../common/widgets.js";

const COLUMNS = ["Name", "Role", "Backends", "Rate", "Added", ""];
const ROLES = {
  predict: "ask models",
  read: "also see status, logs and the audit trail",
  deploy: "also import, start and switch, within the guards",
  admin: "also force, stop, tune, delete and manage keys",
};

export function keysView() {
  const [heading, list] = [h("div.heading", h("h1", "Keys")), h("div.stack")];
  async function refresh() {
    // Asked first, as each request that is denied becomes an entry of the audit trail.
    const caller = await get(path("caller"));
    const obstacle = obstacleFor(caller);
    if (obstacle) return patch(list, card(null, h("p", obstacle)));
    const { keys } = await get(path("keys"));
    const rows = keys.map((key) => row(key, () => revoke(key, caller, refresh)));
    patch(
      heading,
      h("h1", "Keys"),
      button("Add a key", () => add(refresh), { kind: "primary" }),
    );
    patch(
      list,
      card(
        null,
        rows.length
          ? table(COLUMNS, rows)
          : h("p.muted", "There are no keys yet. Give each team or program one of its own."),
      ),
    );
  }
  return { title: "Keys", node: [heading, list], refresh, every: 4000 };
}

function obstacleFor({ name, role, backends }) {
  if (!token.get())
    return "This server has no token, so anyone who reaches it may do anything. To use keys, start it with MODELBAY_TOKEN set.";
  if (role === "admin" && !backends) return null;
  const scope = backends ? ` for ${backends.join(", ")}` : "";
  return `You are using the key ${name}, with the role ${role}${scope}. Only an admin of all backends can manage keys.`;
}

function row({ name, role, backends, rate, created }, onRevoke) {
  return [
    h("strong", name),
    role,
    backends?.join(", ") ?? "All",
    rate ? `${rate.toLocaleString("en")}/s` : "No limit",
    time(created),
    h("div.actions", button("Revoke", onRevoke, { "aria-label": `Revoke ${name}` })),
  ];
}

function add(refresh) {
  async function submit({ name, role, backends, rate, reason }) {
    const patterns = backends.value.split(/[\s,]+/).filter(Boolean);
    const key = await call("POST", path("keys"), {
      name: name.value.trim(),
      role: role.value,
      backends: backends.value.trim() ? patterns : null,
      rate: rate.value ? rate.valueAsNumber : null,
      reason: reason.value,
    });
    tell(
      `The token of ${key.name}`,
      warning("Copy it now. The server keeps only a hash, so it cannot be shown again."),
      command(key.token, "Token"),
    );
  }
  const role = ([value, allowed]) =>
    choice(`${value}: ${allowed}`, { type: "radio", name: "role", value, checked: value === "predict" });
  ask(
    { title: "Add a key", verb: "Add", isEditor: true, submit, onDone: refresh },
    field("Name", h("input", { name: "name", required: true }), "The audit trail shows it as the actor."),
    h("fieldset", h("legend", "Role"), Object.entries(ROLES).map(role)),
    h(
      "div.pair",
      field("Backends", h("input", { name: "backends", placeholder: "All" }), "Such as: search, fraud-*"),
      field(
        "Requests a second",
        h("input", { name: "rate", type: "number", step: "any", min: 0.001, placeholder: "No limit" }),
      ),
    ),
  );
}

function revoke(key, caller, refresh) {
  async function submit({ reason }) {
    await call("DELETE", path("keys", key.name), { reason: reason.value });
    notify(`Revoked ${key.name}.`);
  }
  const read = async () => (await get(path("keys"))).keys.find(({ name }) => name === key.name);
  const subject = { name: `The key ${key.name}`, shown: key, read, describe: (each) => each };
  ask(
    { title: `Revoke ${key.name}?`, verb: "Revoke", isDangerous: true, subject, submit, onDone: refresh },
    h("p", "Its next request is refused. This cannot be undone."),
    key.name === caller.name && warning("This page is using that key."),
  );
}
