"""Run a Dockerfile's steps without an engine, in a folder that stands for the image's root.

Absolute paths are moved below that folder. Only Python, and what it installs, really runs: the programs that
would change this machine record their arguments, and any other program is not found. Nothing is isolated, and
the user stays the same.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

RECORDED = ("apt-get", "chmod", "rm", "useradd")
_ABSOLUTE = re.compile(r"""(?<![^\s"'=:])/(?!/)""")
_PATH = "/usr/local/bin:/usr/bin"
# How pip reaches its index from this machine.
_FOR_PIP = re.compile(r"PIP_.*|HOME|XDG_CONFIG_HOME|SSL_CERT_\w+|REQUESTS_CA_BUNDLE|(?i:\w+_proxy)")


class NotUnderstood(Exception):
    pass


def instructions(text):
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    return [line.strip().partition(" ")[::2] for line in "\n".join(lines).replace("\\\n", "").splitlines()]


def copy_context(source, target):
    """Copy what .dockerignore lets through. Of the rules that match a path or a parent, the last decides."""
    lines = [line.strip() for line in (source / ".dockerignore").read_text().splitlines()]
    rules = [line for line in lines if line and not line.startswith("#")]
    for rule in rules:
        if not re.fullmatch(r"!?[\w.-]+|\*|(\*\*/)?[\w.*-]+", rule):
            raise NotUnderstood(f".dockerignore: {rule}")

    def is_ignored(path):
        matching = [rule for rule in rules if _matches(rule.removeprefix("!"), path)]
        return bool(matching) and not matching[-1].startswith("!")

    def ignored(folder, names):
        return [name for name in names if is_ignored(Path(folder, name).relative_to(source))]

    shutil.copytree(source, target, symlinks=True, ignore=ignored)
    return target


def _matches(pattern, path):
    names = path.parts if pattern.startswith("**/") else path.parts[:1]
    return any(Path(name).match(pattern.removeprefix("**/")) for name in names)


class Image:
    """The last stage of a build. Every stage is built at `root`, so that the paths in a venv stay true."""

    def __init__(self, dockerfile, context, folder, **build_arguments):
        self.root = folder / "root"
        self._folder, self._context, self._given = folder, context, build_arguments
        self._stage = None
        self._arguments, self._global_arguments = {}, {}
        steps = [
            (getattr(self, f"_do_{name.lower()}", None), name, rest)
            for name, rest in instructions(dockerfile)
        ]
        for step, name, rest in steps:
            if not step:
                raise NotUnderstood(f"{name} {rest}")
        for step, _, rest in steps:
            step(rest)

    def path(self, inside):
        return self.root / inside.removeprefix("/")

    def calls(self, program):
        """The arguments of each call of a recorded program, with paths as the Dockerfile has them."""
        record = self._folder / "calls"
        lines = record.read_text().replace(str(self.root), "").splitlines() if record.exists() else []
        return [words for name, *words in map(str.split, lines) if name == program]

    def launcher(self, **variables):
        """A script that does what `docker run --env ...` would. It ignores its arguments."""
        variables = {name: self._moved(value) for name, value in self.variables.items()} | variables
        command = [
            shutil.which("env"),
            "-i",
            *map("=".join, variables.items()),
            *self.entrypoint,
            *self.command,
        ]
        script = f"cd {shlex.quote(str(self.path(self.workdir)))} && exec {shlex.join(command)}"
        return _write_script(self._folder / "launch", script)

    def _moved(self, text):
        return _ABSOLUTE.sub(f"{self.root}/", text)

    def _expanded(self, text):
        known = self._arguments | self.variables
        expanded = re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda found: known[found[1] or found[2]], text)
        if "$" in expanded:
            raise NotUnderstood(text)
        return expanded

    def _do_arg(self, rest):
        name, has_default, default = _understood(r"(\w+)(=?)([\w.,-]*)", rest)
        value = self._given.get(name, default if has_default else self._global_arguments.get(name))
        if value is not None:
            (self._arguments if self._stage else self._global_arguments)[name] = value

    def _do_from(self, rest):
        self.python, name = _understood(r"python:(3\.\d+)-slim(?: AS (\w+))?", rest)
        if self._stage:
            self.root.rename(self._folder / f"stage-{self._stage}")
        self._stage, self._arguments = name or "unnamed", {}
        self.variables, self.user, self.workdir = {"PATH": _PATH}, "root", "/"
        self.volumes, self.ports, self.entrypoint, self.command = [], [], [], []
        for program in RECORDED:
            record = shlex.quote(str(self._folder / "calls"))
            _write_script(self.path(f"/usr/bin/{program}"), f'echo {program} "$@" >> {record}')
        _write_script(self.path("/usr/local/bin/python"), f'exec {shlex.quote(sys.executable)} "$@"')

    def _do_copy(self, rest):
        stage, source, target = _understood(r"(?:--from=(\w+) )?([\w./][\w./-]*) (/[\w./-]+)", rest)
        origin = self._folder / f"stage-{stage}" if stage else self._context
        shutil.copytree(
            origin / source.removeprefix("/"), self.path(target), symlinks=True, dirs_exist_ok=True
        )

    def _do_run(self, rest):
        _understood(r"(?!--|\[|.*<<).+", rest)
        own = {name: self._moved(value) for name, value in self.variables.items()}
        variables = {name: value for name, value in os.environ.items() if _FOR_PIP.fullmatch(name)}
        variables |= {"PIP_COMPILE": "0", **self._arguments, **own}  # Compiling would take most of the time.
        done = subprocess.run(
            ["/bin/sh", "-c", self._moved(rest)],
            env=variables,
            cwd=self.path(self.workdir),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"RUN {rest}\n{done.stdout}{done.stderr}"
        self._leave_what_the_real_programs_would()

    def _leave_what_the_real_programs_would(self):
        if any("install" in words and "tini" in words for words in self.calls("apt-get")):
            _write_script(self.path("/usr/bin/tini"), '[ "$1" = -- ] && shift && exec "$@"')
        for words in self.calls("useradd"):
            if "--create-home" in words:
                self.path(words[words.index("--home-dir") + 1]).mkdir(exist_ok=True)

    def _do_env(self, rest):
        self.variables |= dict(_understood(r"(\w+)=(.*)", pair) for pair in shlex.split(self._expanded(rest)))

    def _do_user(self, rest):
        [self.user] = _understood(r"(\w+)", rest)

    def _do_workdir(self, rest):
        [self.workdir] = _understood(r"(/[\w/.-]*)", rest)
        self.path(self.workdir).mkdir(parents=True, exist_ok=True)

    def _do_volume(self, rest):
        self.volumes += _understood(r"(/[\w/.-]+)", rest)

    def _do_expose(self, rest):
        self.ports += map(int, _understood(r"(\d+)", rest))

    def _do_entrypoint(self, rest):
        self.entrypoint = self._words(rest)

    def _do_cmd(self, rest):
        self.command = self._words(rest)

    def _words(self, rest):
        return json.loads(self._moved(*_understood(r"(\[.*\])", rest)))


def _understood(pattern, text):
    if not (found := re.fullmatch(pattern, text)):
        raise NotUnderstood(text)
    return found.groups()


def _write_script(file, line):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{line}\n")
    file.chmod(0o755)
    return file
