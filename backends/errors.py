"""The two errors that handlers and plugins raise on purpose."""


class InputError(ValueError):
    """The request is at fault. The caller gets 400 with this message.

    `param` names the request parameter at fault, if one is. The /v1 routes report it under the key that their
    caller sent, which also takes the name's place in the message.
    """

    param: str | None = None  # For a subclass that does not call this constructor.

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param


class BundleError(Exception):
    """The bundle cannot be imported or loaded. The message says why, and what to do."""


class Unrecognised(BundleError):
    """No runtime claims the files."""
