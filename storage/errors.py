"""The errors that storage raises. `code` is the error code that the API reports."""


class StorageError(Exception):
    code = "internal_error"


class InvalidValue(StorageError):
    code = "invalid_input"


class InvalidBundle(StorageError):
    code = "invalid_bundle"


class TooLarge(StorageError):
    code = "too_large"


class ModelNotFound(StorageError):
    code = "model_not_found"


class FileNotStored(StorageError):
    code = "not_found"


class VersionConflict(StorageError):
    code = "version_conflict"


class InUse(StorageError):
    code = "in_use"


class Damaged(StorageError):
    code = "digest_mismatch"


class JobConflict(StorageError):
    code = "job_conflict"


class StoreFull(StorageError):
    code = "queue_full"
