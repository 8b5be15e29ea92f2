"""What a launcher is asked to run, and the ways in which that can fail."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ampcheck.errors import AmpcheckError, UsageError

FailureKind = Literal["raised", "died", "hung"]


@dataclass(frozen=True)
class Job:
    """Call `target(payload)` on each of `ranks` ranks, whose process group is already formed."""

    target: str
    """"package.module:function" or "/path/file.py:function"."""
    payload: Any
    ranks: int
    log_dir: Path | None
    """Each rank's stdout and stderr go to rank{N}.log here."""
    needs_bf16: bool = False
    stall_seconds: float | None = None
    """How long every rank may sit idle before that is a deadlock. `math.inf` is for ever."""
    on_progress: Callable[[str], None] | None = None
    """Gets the notes that ranks give to `heartbeat`."""
    on_output: Callable[[int, bytes], None] | None = None
    """Gets a rank's number and its output, as that arrives."""
    bytes_per_rank: int = 0
    """The memory that the target needs beyond Paddle's own, where the caller knows it."""
    name: str = ""
    """Machines that share a job refuse to start unless they agree on this."""
    is_script: bool = False
    """The target imports Paddle and forms the group itself, and may end by exiting with 0."""
    may_idle: bool = False
    """Ranks may sleep or compute for any time. They hang only if all wait for one another."""
    needs_fp16: bool = False
    shares: str | None = None
    """Jobs of one rank that name the same group here may run one after another in one process.

    That saves an import of Paddle where ranks cannot be forked. They must not disturb each other.
    """
    apart: bool = False
    """The ranks form no group: each is a world of one. It needs a launcher with `idle_cores`."""
    writes_only: Sequence[str] | None = None
    """If given, the only folders that a script's job really changes, by absolute paths.

    Its other writes, renames and removals go to a view of the files that its ranks share and that
    ends with it. One that cannot be contained stops the job with a SetupError.
    """


@dataclass(frozen=True)
class Nodes:
    """This machine's place among those that share each job. Machine 0 listens on `master`."""

    nnodes: int
    master: str
    rank: int

    def __post_init__(self) -> None:
        host, _, port = self.master.partition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise UsageError(f"master={self.master!r} must be HOST:PORT, such as 10.0.0.1:29500")
        if self.nnodes < 1:
            raise UsageError(f"nnodes={self.nnodes} must be at least 1")
        if not 0 <= self.rank < self.nnodes:
            raise UsageError(
                f"node rank={self.rank} must be from 0 to {self.nnodes - 1} "
                f"when nnodes={self.nnodes}"
            )

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.master.partition(":")
        return host, int(port)


class RankFailure(AmpcheckError):
    """A job failed. `ranks` are those that failed first, not the peers that then lost them.

    `facts` has those of these that are known:

    - `exception`: the type's name, or `signal`: such as "SIGSEGV".
    - `origin`: the name of the C++ file that raised.
    - `module` and `function`: the innermost Python frame.
    - `stack`: every frame as "module:function", outermost first, with spaces between. For a hang
      it has the frames of every rank that was stuck.
    """

    def __init__(
        self,
        kind: FailureKind,
        ranks: Sequence[int],
        summary: str,
        details: str = "",
        exit_status: int = 1,
        facts: Mapping[str, str] | None = None,
    ) -> None:
        self.facts = dict(facts or {})
        super().__init__(kind, ranks, summary, details, exit_status, self.facts)
        self.kind = kind
        self.ranks = tuple(ranks)
        self.summary = summary
        self.details = details
        self.exit_status = exit_status  # as a shell gives it: 128 + N for signal N

    def __str__(self) -> str:
        return f"{self.summary}\n{self.details}".rstrip()


class Unavailable(AmpcheckError):
    """This machine's GPUs cannot run the job. The message is the reason for skipping it."""
