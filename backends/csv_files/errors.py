"""What reading a file raises. These are `InputError`s, so in a worker they give 400 with their message."""

from backends.errors import InputError


class UnreadableFile(InputError):
    """The file is damaged or ambiguous. The message names the line, the fault and the way out."""


class RowTooLarge(UnreadableFile):
    def __init__(self, where: str, max_row_bytes: int) -> None:
        super().__init__(
            f"{where} is over the limit of {max_row_bytes:,} bytes for a row; shorten or remove it"
        )
