"""The Python client. Answers are the API's JSON, as dicts and lists."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from serving.client import uploading
from serving.client.copying import Copy
from serving.client.sources import open_source
from serving.client.transport import Connection, Json, Progress, encode, with_progress
from serving.datasets.rows import encode_row
from serving.datasets.sources import rows_of
from serving.errors import ModelbayError
from serving.revisions import Strategy

_MAX_RESTART_SECONDS = 60.0
_MAX_PAGE_SIZE = 1000


class Client:
    """Talks to one server. It may be shared between threads. Every failure raises `ModelbayError`.

    A `model` is `name:version`, `implhash:version`, or a name for its last added version. The `reason` of a
    change is kept in the audit trail.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        """Defaults come from MODELBAY_URL, MODELBAY_TOKEN and MODELBAY_CA_FILE.

        Without a `timeout`, only the server's apply. `ca_file` holds the certificates to trust for HTTPS.
        """
        self._server = Connection(url, token, timeout, ca_file)
        self._timeout = timeout
        self.url = self._server.url
        self._call = self._server.call

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def health(self) -> Json:
        return self._call("GET", "/health")

    def plugins(self) -> Json:
        """List the server's runtimes, devices and metrics, and whether each is available."""
        return self._call("GET", "/api/v1/plugins")

    def import_model(
        self,
        source: str | os.PathLike[str],
        *,
        name: str | None = None,
        version: str | int | None = None,
        exclude: str | Iterable[str] = (),
        metadata: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        reason: str | None = None,
    ) -> Json:
        """Upload a folder, an archive, a model file, `hf:org/name[/file][@revision]`, or an s3 or https URL.

        Only the files that the server lacks are sent. An adapter is sent with its base model. `exclude` has
        glob patterns of files and folders to leave out. `metadata` is merged into the version's.
        """
        query = _without_none(name=name, version=version, reason=reason)
        if metadata:
            query["metadata"] = encode(metadata).decode()
        with closing(open_source(os.fspath(source), exclude)) as upload:
            query["filename"] = upload.filename.encode(errors="replace").decode()
            return uploading.send(self._server, upload, query, progress)

    def missing_files(self, hashes: Iterable[str]) -> list[str]:
        """List those of these SHA-256 hashes for which the server has no intact file."""
        return uploading.missing_files(self._server, hashes)

    def copy_model(
        self,
        model: str,
        to: str,
        *,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        progress: Progress | None = None,
        reason: str | None = None,
    ) -> Json:
        """Copy a version to the server at the URL `to`, with its name, digest, distro and metadata.

        `token` and `ca_file` are that server's. They default to MODELBAY_TO_TOKEN and MODELBAY_TO_CA_FILE,
        never to this client's. Returns the version there; `copied` is false if it was there already.
        """
        if not to.strip():
            raise ModelbayError("invalid_input", "the destination is empty; give its URL")
        version = self.model(model)
        path = api_path("models", version["name"], version["version"])
        with closing(Connection(to, token, self._timeout, ca_file, "MODELBAY_TO")) as destination:
            return Copy(self._server, destination, version, path, reason).run(progress)

    def export_model(
        self,
        model: str,
        file: str | os.PathLike[str],
        *,
        image: bool = False,
        encrypt_to: str | Iterable[str] | None = None,
        progress: Progress | None = None,
    ) -> Path:
        """Download a version as tar, or as tar.gz or zip if `file` is so named.

        The file appears only once it is complete. `image` leaves the threshold and the mapping out. With
        `encrypt_to`, one public key or several, it is sealed (encrypted) for those servers.
        """
        target = Path(file)
        name = target.name.lower().removesuffix(".age")
        if name.endswith(".zip"):
            archive_format = "zip"
        elif name.endswith((".gz", ".tgz")):
            archive_format = "tar.gz"
        else:
            archive_format = "tar"
        query = {"format": archive_format, "kind": "image" if image else "distro"}
        if encrypt_to is not None:
            query["encrypt_to"] = encrypt_to if isinstance(encrypt_to, str) else ",".join(encrypt_to)
        elif target.suffix.lower() == ".age" and not self.model(model)["sealed"]:
            raise ModelbayError(
                "invalid_input", f"{target.name} would not be encrypted; give --encrypt-to a key"
            )
        return self._server.download(f"{self._version_path(model)}/export", query, target, progress)

    def backup(self, file: str | os.PathLike[str], *, progress: Progress | None = None) -> Path:
        """Download the whole storage folder, as a tar file for `modelbay restore`."""
        return self._server.download(api_path("backup"), {}, Path(file), progress, mode=0o600)

    def models(self, name: str | None = None) -> list[Json]:
        """List every version, or those of one model, oldest first."""
        return list(self._call("GET", api_path("models", name) if name else api_path("models"))["models"])

    def model(self, model: str) -> Json:
        """Describe one version in the registry."""
        return self._call("GET", self._version_path(model))

    def set_distro(self, model: str, *, reason: str | None = None, **changes: Any) -> Json:
        """Set a version's score `threshold` or label `mapping`. None clears one."""
        return self._call(
            "PATCH", self._version_path(model), body=changes, params=_without_none(reason=reason)
        )

    def set_metadata(
        self, model: str, metadata: Mapping[str, Any] | None, *, reason: str | None = None
    ) -> Json:
        """Merge keys into a version's `metadata`. A value of None removes its key, and None alone all."""
        return self._call(
            "PATCH",
            self._version_path(model),
            body={"metadata": metadata},
            params=_without_none(reason=reason),
        )

    def verify(self, model: str) -> Json:
        """Check a version's stored files against their hashes. Raises `digest_mismatch` on damage."""
        return self._call("POST", f"{self._version_path(model)}/verify")

    def delete_model(self, model: str, *, reason: str | None = None) -> Json:
        return self._call("DELETE", self._version_path(model), params=_without_none(reason=reason))

    def prune(self, name: str, *, keep: int, reason: str | None = None) -> Json:
        """Delete all but a model's last `keep` versions, except those that backends need."""
        return self._call("DELETE", api_path("models", name), params=_without_none(keep=keep, reason=reason))

    def backends(self) -> list[Json]:
        return list(self._call("GET", api_path("backends"))["backends"])

    def backend(self, id: str) -> Json:
        return self._call("GET", api_path("backends", id))

    def start(
        self,
        id: str,
        model: str,
        *,
        digest: str | None = None,
        wait: bool = True,
        reason: str | None = None,
        **settings: Any,
    ) -> Json:
        """Serve `model` under the new backend id `id`. With `digest`, refuse any other content."""
        body = _without_none(id=id, model=model, digest=digest) | settings
        return self._call(
            "POST", api_path("backends"), body=body, params=_without_none(wait=wait, reason=reason)
        )

    def switch(
        self,
        id: str,
        model: str,
        *,
        strategy: Strategy = "overlap",
        digest: str | None = None,
        wait: bool = True,
        reason: str | None = None,
        **settings: Any,
    ) -> Json:
        """Change a backend's version without losing a request.

        Besides backend settings, it takes force, canary, shadow, probation, and limits that tighten the
        backend's policy: min_agreement, max_latency_ratio, min_score, max_score_drop and max_failures.
        """
        body = _without_none(model=model, strategy=strategy, digest=digest) | settings
        return self._call(
            "POST",
            api_path("backends", id, "switch"),
            body=body,
            params=_without_none(wait=wait, reason=reason),
        )

    def compare(self, id: str, model: str, *, digest: str | None = None, **settings: Any) -> Json:
        """Check a version as `switch` would, but move no traffic. It takes the same settings and limits.

        Returns the report, whose `status` is passed or refused.
        """
        return dict(self.switch(id, model, digest=digest, dry_run=True, **settings)["rollout"])

    def cancel(self, id: str, *, reason: str | None = None) -> Json:
        """Call off a switch, a comparison or a change that is still loading or checking its version."""
        return self._call("POST", api_path("backends", id, "cancel"), params=_without_none(reason=reason))

    def policy(self, id: str) -> Json:
        """Get the rules that every switch of a backend must meet."""
        return self._call("GET", api_path("backends", id, "policy"))

    def set_policy(self, id: str, /, *, reason: str | None = None, **keys: Any) -> Json:
        """Change keys of a backend's policy. None resets one to the server's default."""
        return self._call(
            "PATCH", api_path("backends", id, "policy"), body=keys, params=_without_none(reason=reason)
        )

    def evaluation(self, id: str) -> Json:
        """Describe the labelled set that every switch of a backend is scored on."""
        return self._call("GET", api_path("backends", id, "evaluation"))

    def set_evaluation(
        self,
        id: str,
        source: str | os.PathLike[str] | None = None,
        *,
        metric: str | None = None,
        progress: Progress | None = None,
        reason: str | None = None,
    ) -> Json:
        """Upload a labelled set: JSON Lines, CSV, or a folder with a sub-folder of files for each label.

        Without a `source`, change only the `metric` of the set that the backend has.
        """
        path, query = api_path("backends", id, "evaluation"), _without_none(metric=metric, reason=reason)
        if source is None:
            return self._call("PATCH", path, params=query)
        with tempfile.TemporaryFile() as file:  # So that a fault in the last row is found before the upload.
            try:
                file.writelines(map(encode_row, rows_of(Path(source))))
            except OSError as error:
                raise ModelbayError("invalid_input", f"cannot prepare {source}: {error.strerror}") from None
            size = file.tell()
            file.seek(0)
            chunks = iter(lambda: file.read(1 << 20), b"")
            headers = {"Content-Type": "application/jsonl", "Content-Length": str(size)}
            return self._call(
                "PUT", path, params=query, headers=headers, content=with_progress(chunks, size, progress)
            )

    def delete_evaluation(self, id: str, *, reason: str | None = None) -> Json:
        return self._call(
            "DELETE", api_path("backends", id, "evaluation"), params=_without_none(reason=reason)
        )

    def promote(
        self,
        id: str,
        *,
        probation: float | None = None,
        force: bool = False,
        wait: bool = True,
        reason: str | None = None,
    ) -> Json:
        """Make the canary or the shadow active, or end probation early."""
        body = _without_none(probation=probation, force=force)
        return self._call(
            "POST",
            api_path("backends", id, "promote"),
            body=body,
            params=_without_none(wait=wait, reason=reason),
        )

    def await_verdict(self, id: str, model: str) -> Json:
        """Wait until the probation of `model`, a name:version, ends. Raises `rolled_back` if it failed."""

        def is_serving_model(status: Json) -> bool:
            return bool(status["model"]) and "{name}:{version}".format(**status["model"]) == model

        def is_settled(status: Json) -> bool:
            rollout = status["rollout"]["status"]
            return rollout != "in_progress" and not (rollout == "probation" and is_serving_model(status))

        status = self._poll(lambda: self.backend(id), is_settled)
        if status["rollout"]["status"] != "succeeded" or not is_serving_model(status):
            raise ModelbayError("rolled_back", f"{model} did not pass: {status['rollout']['reason']}")
        return status

    def rollback(
        self,
        id: str,
        *,
        if_current: str | None = None,
        strategy: Strategy | None = None,
        wait: bool = True,
        reason: str | None = None,
    ) -> Json:
        """Cancel a switch, canary, shadow or probation, or else go back to the previous revision."""
        body = _without_none(if_current=if_current, strategy=strategy)
        return self._call(
            "POST",
            api_path("backends", id, "rollback"),
            body=body,
            params=_without_none(wait=wait, reason=reason),
        )

    def set(
        self,
        id: str,
        *,
        strategy: Strategy | None = None,
        wait: bool = True,
        reason: str | None = None,
        **settings: Any,
    ) -> Json:
        """Change a backend's settings. None resets one. With `force`, new options skip the policy."""
        body = _without_none(strategy=strategy) | settings
        return self._call(
            "PATCH", api_path("backends", id), body=body, params=_without_none(wait=wait, reason=reason)
        )

    def restart(
        self, id: str, *, strategy: Strategy | None = None, wait: bool = True, reason: str | None = None
    ) -> Json:
        """Replace a backend's workers without dropping requests."""
        body = _without_none(strategy=strategy)
        return self._call(
            "POST",
            api_path("backends", id, "restart"),
            body=body,
            params=_without_none(wait=wait, reason=reason),
        )

    def stop(self, id: str, *, reason: str | None = None) -> Json:
        """Drain and stop a backend."""
        return self._call("DELETE", api_path("backends", id), params=_without_none(reason=reason))

    def examples(self, id: str) -> Json:
        """Get example bodies for predict, under `examples`. `made_up` is true if the bundle has none."""
        return self._call("GET", api_path("backends", id, "examples"))

    def inputs(self, id: str) -> Json:
        """Get the columns or tensors that a backend takes by name. The predict token may ask for this."""
        return self._call("GET", api_path("backends", id, "inputs"))

    def events(self, id: str) -> list[Json]:
        """List a backend's changes of state, oldest first. The last one of a switch has its `report`."""
        return list(self._call("GET", api_path("backends", id, "events"))["events"])

    def logs(self, id: str, *, after: int = 0) -> list[Json]:
        """List the lines that a backend's workers wrote, from those whose `seq` is above `after`."""
        return list(self._call("GET", api_path("backends", id, "logs"), params={"after": after})["lines"])

    def predict(
        self,
        id: str,
        input: Any,
        *,
        parameters: Mapping[str, Any] | None = None,
        routing_key: str | None = None,
    ) -> Json:
        """Run one input through a backend.

        `input` is any JSON value, arrays included, or bytes, or a `Path` whose content is sent. During a
        canary, requests with the same `routing_key` go to the same version.
        """
        body = {"input": input, **_without_none(parameters=parameters)}
        return self._call(
            "POST", api_path("backends", id, "predict"), body=body, headers=_routing_headers(routing_key)
        )

    def predict_many(
        self,
        id: str,
        inputs: Iterable[Any],
        *,
        parameters: Mapping[str, Any] | None = None,
        routing_key: str | None = None,
    ) -> Json:
        """Like `predict`, for several inputs in one request."""
        body = {"inputs": list(inputs), **_without_none(parameters=parameters)}
        return self._call(
            "POST", api_path("backends", id, "predict"), body=body, headers=_routing_headers(routing_key)
        )

    def predict_batch(self, id: str, rows: Iterable[Mapping[str, Any]]) -> Json:
        """Run rows of `{"input", "parameters"}` behind live traffic, and wait for them.

        `results` has an `output` or an `error` for each row: a bad row does not raise.
        """
        return self._call("POST", api_path("backends", id, "batch"), body={"rows": list(rows)})

    def submit(
        self, id: str, input: Any, *, parameters: Mapping[str, Any] | None = None, job: str | None = None
    ) -> Json:
        """Queue a request as a job. With a `job` id of your own, a retry does not run it twice."""
        body = {"input": input, **_without_none(parameters=parameters, id=job)}
        return self._call("POST", api_path("backends", id, "jobs"), body=body)

    def submit_many(
        self,
        id: str,
        inputs: Iterable[Any],
        *,
        parameters: Mapping[str, Any] | None = None,
        job: str | None = None,
    ) -> Json:
        """Like `submit`, for several inputs in one job."""
        body = {"inputs": list(inputs), **_without_none(parameters=parameters, id=job)}
        return self._call("POST", api_path("backends", id, "jobs"), body=body)

    def job(self, job: str, *, wait: bool = False, owner: str | None = None) -> Json:
        """Get a job's status, and its result if it has one. With `wait`, block until it is done or failed.

        An admin names the `owner` of another key's job.
        """
        read = functools.partial(self._call, "GET", api_path("jobs", job), params=_without_none(owner=owner))
        return self._poll(read, lambda found: found["status"] in ("done", "failed")) if wait else read()

    def delete_job(self, job: str, *, owner: str | None = None) -> Json:
        """Cancel a job, or delete its result."""
        return self._call("DELETE", api_path("jobs", job), params=_without_none(owner=owner))

    def jobs(
        self, *, backend: str | None = None, status: str | None = None, limit: int | None = None
    ) -> list[Json]:
        """List jobs without their results, newest first: all that match, or the newest `limit`."""
        return self._read_pages(api_path("jobs"), "jobs", limit, backend=backend, status=status)

    def clear_jobs(
        self, *, backend: str | None = None, status: str | None = None, reason: str | None = None
    ) -> Json:
        """Delete the jobs that match. `deleted` says how many there were."""
        query = _without_none(backend=backend, status=status, reason=reason)
        return self._call("DELETE", api_path("jobs"), params=query)

    def caller(self) -> Json:
        """Get the `name`, `role` and `backends` of the key that this client uses."""
        return self._call("GET", api_path("caller"))

    def list_keys(self) -> list[Json]:
        """List the named keys, without their tokens."""
        return list(self._call("GET", api_path("keys"))["keys"])

    def add_key(
        self,
        name: str,
        role: str,
        *,
        backends: str | Iterable[str] | None = None,
        rate: float | None = None,
        reason: str | None = None,
    ) -> Json:
        """Make a key with the role predict, read, deploy or admin. Only this answer has its `token`.

        `backends` has the ids or glob patterns that it is limited to. `rate` is in requests a second.
        """
        if backends is not None:
            backends = [backends] if isinstance(backends, str) else list(backends)
        body = _without_none(name=name, role=role, backends=backends, rate=rate)
        return self._call("POST", api_path("keys"), body=body, params=_without_none(reason=reason))

    def revoke_key(self, name: str, *, reason: str | None = None) -> Json:
        """Delete a key. Its next request is refused."""
        return self._call("DELETE", api_path("keys", name), params=_without_none(reason=reason))

    def audit(
        self, target: str | None = None, *, actor: str | None = None, limit: int | None = None
    ) -> list[Json]:
        """List changes and refusals, newest first: all that match, or the newest `limit`.

        `target` is a backend's id, a model's name, a name:version or a key's name.
        """
        return self._read_pages(api_path("audit"), "entries", limit, target=target, actor=actor)

    def _read_pages(self, path: str, field: str, limit: int | None, **filters: str | None) -> list[Json]:
        """Gather a list that comes in pages. Each page's `next` is the `before` of the one after it."""
        found: list[Json] = []
        before = None
        while True:
            size = _MAX_PAGE_SIZE if limit is None else min(limit - len(found), _MAX_PAGE_SIZE)
            page = self._call("GET", path, params=_without_none(limit=size, before=before, **filters))
            found += page[field]
            before = page["next"]
            if before is None or len(found) == limit:
                return found

    def _poll(self, read: Callable[[], Json], is_final: Callable[[Json], bool]) -> Json:
        """Call `read` until `is_final`. After the first response, outlast a key's rate and a restart."""
        found = read()
        last_answer = time.monotonic()
        pause = 0.02
        while not is_final(found):
            pause = min(1.5 * pause, 1)
            time.sleep(pause)
            try:
                found = read()
                last_answer = time.monotonic()
            except ModelbayError as error:
                if error.code == "rate_limited":
                    continue
                is_down = error.status in (None, 502, 503)
                if not is_down or time.monotonic() - last_answer > _MAX_RESTART_SECONDS:
                    raise
        return found

    def _version_path(self, model: str) -> str:
        name, colon, version = model.partition(":")
        if not colon:
            version = self._call("GET", api_path("models", name))["models"][-1]["version"]
        return api_path("models", name, version)


def api_path(*segments: str) -> str:
    """Join `segments` into a path under /api/v1. Refuse any, such as `..`, that would change the route."""
    for segment in segments:
        if not segment.strip(".") or "/" in segment:
            raise ModelbayError("invalid_input", f"{segment!r} is not a name, a version or a backend id")
    return "/api/v1/" + "/".join(quote(segment, safe="", errors="replace") for segment in segments)


def _routing_headers(key: str | None) -> dict[str, str]:
    return {"X-Routing-Key": quote(key, errors="replace")} if key else {}


def _without_none(**values: Any) -> Json:
    return {key: value for key, value in values.items() if value is not None}
