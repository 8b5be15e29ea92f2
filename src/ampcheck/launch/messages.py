"""The structured messages that pass between a launcher, a fork server and a rank."""

from typing import Literal, TypedDict


class RankSpec(TypedDict):
    """What a rank needs to start a job. Paths are bytes, as they need not be valid UTF-8."""

    rank: int
    ranks: int
    target: bytes
    is_script: bool
    device: str
    loopback_only: bool
    environment: dict[bytes, bytes | None]
    """Changes to the server's environment. None removes a variable."""
    path: list[bytes]
    cwd: bytes


class ScriptPayload(TypedDict):
    """The payload of a job that runs a user's script."""

    argv: list[bytes]
    is_module: bool
    emulate: bool
    """Whether CPU ranks stand in for the GPUs that the script asks for."""
    may_spawn: bool


class ErrorReport(TypedDict):
    """An exception that a rank raised."""

    name: str
    message: str
    traceback: str
    kind: Literal["usage", "setup"] | None
    """Set for ampcheck's own errors, which the launcher raises again."""
    stack: list[list[str]]
    """The module, function and file of each frame, outermost first."""
