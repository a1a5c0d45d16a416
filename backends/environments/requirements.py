"""Read a bundle's requirements.txt, and the files that it includes."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from packaging.requirements import InvalidRequirement, Requirement

from backends.environments.needs import applies, is_modelbay
from backends.errors import BundleError
from backends.plugins.base import Bundle, Runtime
from backends.plugins.bundle_text import read_text

FILE = "requirements.txt"

_ARCHIVES = (".whl", ".tar.gz", ".zip")
_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_REMOTE = re.compile(r"(?!file:)[a-z][\w+.-]*://|\$\{")


@dataclass
class Requirements:
    """What a bundle asks for, with its includes followed and without comments."""

    named: list[tuple[Requirement, str]] = field(default_factory=list)
    """Each package for this machine that comes from an index, and its line, which may add hashes."""
    sources: list[str] = field(default_factory=list)
    """The lines that say where packages come from: indexes and other options, URLs and files."""
    constraints: list[str] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    """The bundle's own archives that `sources` refer to."""
    problems: list[str] = field(default_factory=list)
    """Why they cannot be installed as they are. That matters only when an environment is built."""


def file_for(runtime: Runtime | None, bundle: Bundle) -> str:
    return (runtime and runtime._requirements_file(bundle)) or FILE


def read(bundle: Bundle, requires: Iterable[str] = (), file: str = FILE) -> Requirements:
    """What the bundle's requirements file, if it has one, and model.yaml's `requires` ask for together."""
    reader = _Reader(bundle)
    if file in bundle.files:
        reader.read_file(file, is_constraints=False)
    reader.read_lines(requires, "model.yaml", is_constraints=False)
    return reader.found


class _Unusable(Exception):
    """A line cannot be installed from. The message follows the quoted line."""


class _Reader:
    """Gathers `found` from one bundle. It lives for one call of `read`."""

    def __init__(self, bundle: Bundle) -> None:
        self.found = Requirements()
        self._bundle = bundle
        self._seen: set[tuple[str, bool]] = set()

    def read_file(self, file: str, *, is_constraints: bool) -> None:
        if (file, is_constraints) in self._seen:
            return
        self._seen.add((file, is_constraints))
        try:  # A byte of another encoding does no harm in a comment.
            text = read_text(self._bundle, file, errors="replace")
        except BundleError as error:
            self.found.problems.append(str(error))
            return
        lines = text.replace("\\\n", " ").splitlines()
        self.read_lines(lines, file, is_constraints=is_constraints)

    def read_lines(self, lines: Iterable[str], file: str, *, is_constraints: bool) -> None:
        for raw in lines:
            line = " ".join(_COMMENT.sub("", raw).split())
            try:
                if line:
                    self._read_line(line, posixpath.dirname(file), is_constraints)
            except _Unusable as problem:
                self.found.problems.append(f'{file}: "{line[:200]}" {problem}')

    def _read_line(self, line: str, folder: str, is_constraints: bool) -> None:
        option, value = given.groups() if (given := _OPTION.fullmatch(line)) else ("", line)
        if option in ("-r", "--requirement", "-c", "--constraint"):
            included = posixpath.normpath(posixpath.join(folder, value))
            if included not in self._bundle.files:
                raise _Unusable("names a file that is not in the bundle; add it")
            self.read_file(included, is_constraints=is_constraints or option in ("-c", "--constraint"))
        elif option in ("-f", "--find-links"):
            self._read_links(value, folder)
        elif option == "--require-hashes":
            pass  # The worker's own packages have none. uv checks the hashes that are given in any case.
        elif option not in ("", "-e", "--editable"):
            self.found.sources.append(line)
        elif is_constraints:
            self.found.constraints.append(value)
        else:
            self._read_package(value)

    def _read_links(self, place: str, folder: str) -> None:
        if not (_REMOTE.match(place) or place.startswith(("/", "file:"))):
            place = posixpath.normpath(posixpath.join(folder, place))
            archives = self._bundle.having(*_ARCHIVES)
            inside = {file for file in archives if (posixpath.dirname(file) or ".") == place}
            if not inside:
                raise _Unusable("names no folder of the bundle that holds wheels; add them")
            self.found.files |= inside
        self.found.sources.append(f"--find-links {place}")

    def _read_package(self, line: str) -> None:
        text = line.partition(" --")[0]
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            requirement = None
        if requirement and not _is_for_this_machine(requirement):
            return
        # modelbay is never installed, so where `pip freeze` says that it came from does not matter.
        is_named = requirement and (is_modelbay(requirement) or not requirement.url)
        if requirement and is_named and not requirement.name.endswith(_ARCHIVES):
            self.found.named.append((requirement, line))
            return
        if text.endswith("#egg=modelbay"):
            return

        place = (requirement and requirement.url) or re.split(r"[\[;]", text)[0].strip()
        if not _REMOTE.match(place):
            self.found.files.add(self._archive_at(place))
        self.found.sources.append(line)

    def _archive_at(self, place: str) -> str:
        file = posixpath.normpath(place.removeprefix("file:"))
        if file in self._bundle.having(*_ARCHIVES):
            return file
        if file.startswith("/") or re.match(r"[A-Za-z]:", file):
            raise _Unusable(
                "names a path outside the bundle; give the version instead, "
                "as `pip list --format=freeze` does, or put the wheel in the bundle"
            )
        if file == "." or any(other.startswith(f"{file}/") for other in self._bundle.files):
            raise _Unusable(
                "names a folder; the bundle's own code needs no installing, and other code goes in as a wheel"
            )
        raise _Unusable('is neither a requirement such as "timm>=1.0" nor a wheel in the bundle')


def _is_for_this_machine(requirement: Requirement) -> bool:
    try:
        return applies(requirement)
    except (ValueError, KeyError) as error:
        raise _Unusable(f"has a marker that cannot be evaluated: {error}") from None
