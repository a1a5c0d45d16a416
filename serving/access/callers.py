"""Who is asking, and what they may do."""

import re
import typing
from collections.abc import Sequence
from fnmatch import translate

from serving.errors import ModelbayError
from settings.keys import Role

TOKEN_PREFIX = "mbk_"  # So that a scanner can recognise a leaked one.
_RANKS = {role: rank for rank, role in enumerate(typing.get_args(Role))}


class OutOfScope(ModelbayError):
    def __init__(self, caller: "Caller", problem: str, backend_id: str | None = None) -> None:
        scope = ", ".join(caller.patterns or ())
        super().__init__("forbidden", f'the key "{caller.name}" is for the backends {scope}, and {problem}')
        self.backend_id = backend_id


class Caller:
    """It never changes, so any thread may use it."""

    __slots__ = ("_scope", "name", "patterns", "role")

    def __init__(self, name: str, role: Role, patterns: Sequence[str] | None = None) -> None:
        self.name = name
        self.role = role
        self.patterns = patterns
        """Of the backend ids that it is limited to. None means all."""
        self._scope = None if patterns is None else re.compile("|".join(map(translate, patterns)) or "(?!)")

    def has_role(self, role: Role) -> bool:
        """Whether it has this role, or a higher one."""
        return _RANKS[self.role] >= _RANKS[role]

    def sees(self, backend_id: str) -> bool:
        return self._scope is None or self._scope.match(backend_id) is not None

    def require_role(self, role: Role, needed_for: str) -> None:
        if not self.has_role(role):
            message = f'the key "{self.name}" has the role {self.role}, and {needed_for} needs {role}'
            raise ModelbayError("forbidden", message)

    def require_backend(self, backend_id: str) -> None:
        if not self.sees(backend_id):
            raise OutOfScope(self, f"{backend_id[:200]!r} is not among them", backend_id)

    def require_whole_server(self, needed_for: str) -> None:
        """For what concerns every backend, such as the keys or the stored versions."""
        self.require_role("admin", needed_for)
        if self.patterns is not None:
            raise OutOfScope(self, f"{needed_for} needs a key without that limit")


SERVER = Caller("server", "admin")
"""For what the server does by itself."""
ANONYMOUS = Caller("anonymous", "admin")
"""Anyone, on a server without a token or on a route that needs none."""
UNKNOWN = Caller("anonymous", "predict", ())
"""Someone who has not been let in. They see no backend."""
