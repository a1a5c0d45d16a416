"""The plain records that a worker is given and gives back. They hold nothing but msgpack values."""

from typing import Any

from msgspec import Struct


class Distro(Struct, frozen=True):
    """A version's threshold and mapping, which can change without a new version."""

    threshold: tuple[float, ...] | float | None = None
    mapping: tuple[str, ...] | None = None


class MediaLimits(Struct, frozen=True):
    """The server settings of the same names: how large media may be once they are decoded."""

    max_image_pixels: int = 210_000_000
    max_audio_seconds: float = 4 * 3600
    max_video_seconds: float = 3600
    max_video_frames: int = 256


class Lock(Struct, frozen=True):
    """What a bundle's requirements have resolved to. It is stored in state.db."""

    environment: str
    """The id of the environment, a hash of its content."""
    inputs: str
    """A hash of the requirements, with the worker's own needs and its Python."""
    pins: tuple[str, ...]
    """Every package, as name==version."""


class BundleEnvironment(Struct, frozen=True):
    """Tells a worker to find or build its bundle's environment, and to start again in it."""

    store: str | None
    """The folder of environments. None on a cluster, where each node has its own."""
    lock: Lock | None
    """Set if the version has run before."""


class Assignment(Struct, frozen=True):
    """A worker's spec: which model to load, on which device, and with which settings."""

    path: str
    files: tuple[str, ...]
    impl: str
    task: str | None
    labels: tuple[str, ...]
    requires: tuple[str, ...]
    options: bytes
    """JSON, like `examples`: msgpack cannot hold every number that JSON can."""
    examples: bytes
    tolerance: float | None
    examples_distro: Distro
    distro: Distro
    device: str
    threads: int
    worker: int = 0
    backend_options: bytes = b"{}"
    runtime_settings: bytes = b"{}"
    memory_limit: int | None = None
    strict_math: bool | None = None
    legacy: bool = False
    """Whether the bundle came from AI-Serving."""
    sealed: bool = False
    """Whether the bundle is sealed: `path` is in a private folder in memory, and nothing may go to disk."""
    media_limits: MediaLimits = MediaLimits()
    environment: BundleEnvironment | None = None
    hub_access: bool = False
    name: str = "model"
    """What the model is stored as."""


class Placed(Struct, frozen=True):
    """The device that a worker chose, and why."""

    device: str
    reason: str
    resident_limit: int | None
    """Bytes of memory that the worker's process may hold."""


class ProtocolHints(Struct, frozen=True):
    """What the adapters of Triton's protocols need to know of a model from a Triton folder."""

    config: bytes | None = None
    """Its config as JSON, in the form that Triton's HTTP route gives."""
    is_batched: bool = False
    """Whether the config has a `max_batch_size`, so that each tensor's first axis is the batch."""
    is_decoupled: bool = False
    labels: dict[str, list[str]] = {}
    """By the output's name."""
    input_aliases: dict[str, str] = {}
    """For an input of the config, the model's own name for it, if that is another."""


class Description(Struct, frozen=True):
    """A loaded model's metadata. `Runner` explains the fields of the same names."""

    task: str
    batchable: bool
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    facts: dict[str, Any]
    streams: bool
    batch_seconds: float | None
    most_at_once: int | None
    hooks: tuple[str, ...]
    """Which of preprocess and postprocess the handler has. With one, callers see other inputs or outputs."""
    takes_turns: bool = False
    protocol_hints: ProtocolHints = ProtocolHints()
    applies_distro: bool = False


class Tensor(Struct, frozen=True, array_like=True):
    """A tensor's header. Its data is the next `size` bytes of `Item.content` or `Outcome.output`."""

    name: str
    datatype: str
    """As the Open Inference Protocol names it."""
    shape: tuple[int, ...]
    size: int
    is_json: bool = False


class Envelope(Struct, frozen=True, array_like=True):
    """What came with an item in another server's protocol, for the runtime of that server's models.

    Other runtimes ignore it, so that a request can be replayed on any version.
    """

    protocol: str
    content: bytes


class Item(Struct, frozen=True, array_like=True):
    """One input as the client sent it. Only the worker parses it."""

    content: bytes
    is_json: bool
    tensors: tuple[Tensor, ...] = ()
    envelope: Envelope | None = None


class Call(Struct, frozen=True, array_like=True):
    """One item for the worker to run, with its request's parameters. The `Outcome` has the same `id`."""

    id: int
    request_id: str
    item: Item
    parameters: bytes
    """A JSON object."""
    streamed: bool = False
    outputs: tuple[str, ...] | None = None
    """Asks for arrays as tensors, not as JSON: those with these names, or all if it is empty."""


class ReplyHead(Struct, frozen=True, array_like=True):
    """How another server's model wants its answer or its error to be sent."""

    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()
    grpc_code: str | None = None
    """The name of a gRPC status, where it does not follow from `status`."""
    parameters: bytes = b"{}"
    """A JSON object, for a response of the Open Inference Protocol."""


class Outcome(Struct, array_like=True):
    """The answer to the call with this id, as JSON or as `tensors`, or its error. Times are in seconds."""

    id: int
    output: bytes = b""
    error: str | None = None
    callers_fault: bool = False
    preprocess: float = 0.0
    inference: float = 0.0
    postprocess: float = 0.0
    batch_size: int = 1
    usage: dict[str, int] = {}
    partial: bool = False
    """True for a piece of a stream, after which more follows."""
    out_of_memory: bool = False
    non_finite: bool = False
    """Whether the output has NaN or an infinity, which JSON shows as null."""
    tensors: tuple[Tensor, ...] = ()
    param: str | None = None
    """The parameter that an `InputError` named."""
    is_raw: bool = False
    """Whether `output` is plain bytes. Only an item whose envelope asks for that gets such an outcome."""
    head: ReplyHead | None = None
