"""The job that a launcher runs, and the errors that it can raise."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ampcheck.errors import AmpcheckError, UsageError

MAX_RANKS = 64
FailureKind = Literal["raised", "died", "hung"]


@dataclass(frozen=True)
class Job:
    """Call `target(payload)` on each of `ranks` ranks, whose process group is already formed."""

    target: str
    """"package.module:function" or "/path/file.py:function"."""
    payload: object
    """Anything that `codec.encode` takes. The target gets it as lists, dicts and arrays."""
    ranks: int
    log_dir: Path | None
    """Each rank's stdout and stderr go to rank{N}.log here."""
    needs: Collection[str] = ()
    """What its GPUs must have, of "fp16", "bf16" and "flash attention"."""
    stall_seconds: float | None = None
    """How long all ranks may be idle before the job counts as hung. `math.inf` means no limit."""
    on_progress: Callable[[str], None] | None = None
    """Called with each note that a rank passes to `heartbeat`."""
    on_output: Callable[[int, bytes], None] | None = None
    """Called with a rank's number and its output, as that arrives."""
    name: str = ""
    """Machines that share a job refuse to start unless they agree on this."""
    is_script: bool = False
    """The target imports Paddle and forms the group itself, and may end by exiting with 0."""
    paddle_flags: Mapping[str, str] | None = None
    """Lets a script's CPU ranks start with Paddle imported, under these variables."""
    may_idle: bool = False
    """Allows ranks to sleep or compute for any time. The job hangs only if all wait for a peer."""
    apart: bool = False
    """Runs each rank with a world size of 1. The launcher must have enough `idle_cores`."""
    writes_only: Sequence[str] | None = None
    """The absolute paths of the only folders that a script may really change. None allows all.

    Its other writes, renames and removals go to a private view of the files, which the ranks share
    and which is discarded afterwards. A change that cannot be redirected raises SetupError.
    """

    def __post_init__(self) -> None:
        if not 1 <= self.ranks <= MAX_RANKS:
            raise UsageError(f"ranks={self.ranks} must be from 1 to {MAX_RANKS}")
        if self.stall_seconds is not None and not self.stall_seconds > 0:
            raise UsageError(f"stall_seconds={self.stall_seconds} must be more than 0")


@dataclass(frozen=True)
class Nodes:
    """The machines that share each job, and this machine's rank. Machine 0 listens on `master`."""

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

    `facts` has these keys, where their values are known:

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
