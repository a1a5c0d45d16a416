"""Copy a version from one server to another, by way of a temporary file on this machine."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from serving.client import uploading
from serving.client.sources import open_source
from serving.client.transport import Connection, Json, Progress, encode
from serving.errors import ModelbayError


class Copy:
    """One copy of `version`, which is at `path` on both servers. It belongs to the thread that runs it."""

    def __init__(
        self, source: Connection, destination: Connection, version: Json, path: str, reason: str | None
    ) -> None:
        self._source = source
        self._destination = destination
        self._version = version
        self._path = path
        self._ref = "{name}:{version}".format(**version)
        self._reason = {"reason": reason} if reason else {}

    def run(self, progress: Progress | None) -> Json:
        """Return the destination's version. `copied` says whether it was sent."""
        with self._naming_destination():
            existing = self._find_existing()
            if existing and not self._needs_repair(existing):
                return self._described(self._with_metadata(existing, is_new=False), copied=False)
            query = self._import_query()  # Before the download: it also shows that the token may import.
        with tempfile.TemporaryDirectory(prefix="modelbay-") as folder:
            file = self._source.download(f"{self._path}/export", {}, Path(folder, "export"), progress)
            with self._naming_destination():
                arrived = self._import(file, query, progress)
                self._check_digest(arrived)
                return self._described(self._with_metadata(arrived, is_new=not existing), copied=True)

    @contextmanager
    def _naming_destination(self) -> Iterator[None]:
        """A server's own errors do not say which of the two it is."""
        url = self._destination.shown_url
        try:
            yield
        except ModelbayError as error:
            if error.code == "unauthorized" and not self._destination.withholds_token:
                message = f"{url} needs a valid token; give --to-token or MODELBAY_TO_TOKEN"
            else:
                message = error.message if url in error.message else f"{url}: {error.message}"
            raise ModelbayError(error.code, message, error.param, error.status) from None

    def _find_existing(self) -> Json | None:
        try:
            existing = self._destination.call("GET", self._path)
        except ModelbayError as error:
            if error.code == "model_not_found":
                return None
            raise
        if existing["digest"] != self._version["digest"]:
            raise ModelbayError(
                "version_conflict",
                f"{self._destination.shown_url} has {self._ref} with other content "
                f"({existing['digest'][:19]}, not {self._version['digest'][:19]}); "
                "delete that, or export this and import it as another version",
            )
        return existing

    def _needs_repair(self, existing: Json) -> bool:
        try:
            self._destination.call("POST", f"{self._path}/verify")
        except ModelbayError as error:
            if error.code != "digest_mismatch":
                raise
            if existing["sealed"] != self._version["sealed"]:
                raise ModelbayError(
                    error.code,
                    f"{self._ref} is damaged on {self._destination.shown_url}, and a sealed and a plain "
                    "version cannot repair each other; delete it there, and copy again",
                ) from None
            return True
        return False

    def _import_query(self) -> Json:
        query = {key: self._version[key] for key in ("name", "version")}
        if uploading.missing_files_if_known(self._destination, ()) is not None:  # An older one takes neither.
            query |= {"digest": self._version["digest"], **self._reason}
        return query

    def _import(self, file: Path, query: Json, progress: Progress | None) -> Json:
        if not self._version["sealed"]:
            return uploading.send(self._destination, open_source(str(file)), query, progress)
        # A sealed file has the distro of the day when it was sealed.
        distro = encode({key: self._version[key] for key in ("threshold", "mapping")})
        with file.open("rb") as stream:
            parts = {"file": stream, "distro": distro}
            return self._destination.call("POST", "/api/v1/models", params=query, files=parts)

    def _check_digest(self, arrived: Json) -> None:
        """An older server has not checked it."""
        if arrived["digest"] != self._version["digest"]:
            raise ModelbayError(
                "digest_mismatch",
                f"{self._ref} arrived with the digest {arrived['digest']}, not {self._version['digest']}; "
                f"delete it from {self._destination.shown_url}, and copy it again",
            )

    def _with_metadata(self, there: Json, *, is_new: bool) -> Json:
        """Keys that were added at the destination stay. Those that only a sealed file still has do not."""
        if "metadata" not in there:
            return there
        wanted = self._version.get("metadata", {})
        changes = {  # Compared as JSON, since Python takes true for 1.
            key: value for key, value in wanted.items() if encode(there["metadata"].get(key)) != encode(value)
        }
        if is_new:
            changes |= dict.fromkeys(there["metadata"].keys() - wanted.keys())
        if not changes:
            return there
        return self._destination.call("PATCH", self._path, body={"metadata": changes}, params=self._reason)

    def _described(self, there: Json, *, copied: bool) -> Json:
        url = self._destination.shown_url
        warnings = list(there.get("warnings", ()))
        if there["disthash"] != self._version["disthash"]:
            warnings.append(
                f"{self._ref} keeps the other threshold or mapping that it has on {url}; "
                "change that with `modelbay distro`"
            )
        if self._version.get("metadata") and "metadata" not in there:
            warnings.append(f"{url} keeps no metadata; upgrade it, and copy again")
        if self._version["sealed"] and not there["sealed"]:
            warnings.append(f"{url} keeps {self._ref} unsealed; delete it there, and copy again")
        return there | {"warnings": warnings, "copied": copied}
