// The server's errors name the way out as a flag or a query argument. This names the page's own control.

const UNDER_SETTINGS = "under the backend's Settings";

/** `forcing` says how to force what was refused, which depends on where it was asked for. */
export function reworded(message, forcing = "skip the checks, under More") {
  const ways = [
    [/(anyway, )use --force( \("force": true\))?/, `$1${forcing}.`],
    [
      /so it needs the overlap strategy; use that, or set probation=0, or use --force/,
      `so do not unload the old version first; or set probation to 0 ${UNDER_SETTINGS}, or ${forcing}`,
    ],
    [/export it with --encrypt-to (\S*)/, "seal it with `modelbay export --encrypt-to $1`"],
    [/so (it needs|they need) the overlap strategy/, "so do not unload the old version first"],
    [
      /^force skips the replay that min_agreement needs; give one of them/,
      "Skipping the checks skips the replay, which the least agreement needs; choose one of them",
    ],
    [/Unload the running version first, with --strategy replace/, "Choose to unload the old version first"],
    [/add \?name=NAME, or/, "give one under Name the next import, or as"],
    [/ \(--environment bundle\)/, ` (${UNDER_SETTINGS})`],
    [/: --hub-access\)/, `, ${UNDER_SETTINGS})`],
    [
      /give the backend --option inference_sha256=(\w*)/,
      `add "inference_sha256": "$1" to options, ${UNDER_SETTINGS}`,
    ],
    [/; see `modelbay logs`/, ""],
    [/`modelbay status [^`]*` shows/, "its Overview shows"],
    [/free some with `modelbay prune`/, "free some by deleting versions, under Models"],
    [/; `modelbay keys` lists them/, ""],
    [/, and this route needs /, ", and this needs "],
  ];
  return ways.reduce((text, [advice, way]) => text.replace(advice, way), message);
}
