"""Finds the ranks that caused a job to fail, and describes the failure."""

import re
import signal
from collections.abc import Sequence

from ampcheck.errors import AmpcheckError, SetupError, UsageError
from ampcheck.launch.handle import RankHandle
from ampcheck.launch.job import RankFailure
from ampcheck.launch.messages import ErrorReport
from ampcheck.launch.processes import describe_exit, signal_name
from ampcheck.launch.stacks import StackFrame, cpp_calls, dumped_frames, stack_facts

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Socket (unexpectedly )?closed|Broken pipe|TIMEOUT"
    r"|Timed out waiting|TCP (send|receive) error|remote process exit|ncclRemoteError"
)
_CRASH_REPORT = re.compile(r"Fatal Python error|-+\nC\+\+ Traceback")
_CPP_ORIGIN = re.compile(r"\(at (?:\S*/)?(\S+):\d+\)")
_DECORATION_LINE = re.compile(r"[-{\s]*|\(External\)\s*|\s*====.*")
_LINES_OF_OUTPUT = 30
_LONGEST_SUMMARY = 300


def is_peer_loss(rank: RankHandle) -> bool:
    """Return whether this rank failed only because a peer disconnected or never connected."""
    if rank.error is not None:
        return not rank.error["kind"] and bool(_LOST_PEER.search(rank.error["message"]))
    # Gloo also throws in its own threads, which aborts the process.
    abort_message = rank.last_output.partition("terminate called")[2]
    return rank.exit_code == -signal.SIGABRT and bool(_LOST_PEER.search(abort_message))


def as_ampcheck_error(error: ErrorReport) -> AmpcheckError | None:
    """Rebuild a usage or setup error, which is reported without a traceback. Else return None."""
    kind = {"usage": UsageError, "setup": SetupError}.get(error["kind"] or "")
    return kind(error["message"]) if kind else None


def failure_from_ranks(failed: Sequence[RankHandle]) -> AmpcheckError:
    """Describe the failure of the first rank, and list the ranks that failed in the same way."""
    first = failed[0]
    if first.error is not None:
        headline = _headline(first.error)
        same_failure = [
            rank.number for rank in failed if rank.error and _headline(rank.error) == headline
        ]
        summary = f"{format_ranks(same_failure)} raised {headline}"
        facts = {"exception": first.error["name"]} | stack_facts([_frames(first)])
        if origins := _CPP_ORIGIN.findall(first.error["message"]):
            facts["origin"] = origins[-1]
        failure = RankFailure(
            "raised", same_failure, summary, first.error["traceback"], facts=facts
        )
        return as_ampcheck_error(first.error) or failure
    code = first.exit_code
    assert code is not None
    same_failure = [rank.number for rank in failed if rank.exit_code == code]
    summary = f"rank {first.number} {describe_exit(code)}"
    if code == -signal.SIGKILL:
        summary += ", which is how Linux ends a process when memory runs out"
    facts = stack_facts([_frames(first)]) | ({"signal": signal_name(-code)} if code < 0 else {})
    status = 128 - code if code < 0 else code or 1
    return RankFailure("died", same_failure, summary, _crash_details(first), status, facts)


def _crash_details(rank: RankHandle) -> str:
    frames, calls = _frames(rank), cpp_calls(rank.last_output)
    before = _CRASH_REPORT.split(rank.last_output)[0] if frames else rank.last_output
    lines = before.strip().splitlines()[-_LINES_OF_OUTPUT:]
    sections: dict[str, Sequence[object]] = {
        "The last line of your own code": [frame for frame in frames if frame.is_user_code][-1:],
        "Its Python stack (most recent call last)": frames,
        "Its last C++ calls": [f"  {call}" for call in calls],
        "Its last output": [line[:_LONGEST_SUMMARY] for line in lines],
    }
    blocks = ("\n".join([f"{title}:", *map(str, rows)]) for title, rows in sections.items() if rows)
    return "\n".join(blocks) or "It wrote nothing."


def hang_failure(ranks: Sequence[RankHandle], reason: str) -> RankFailure:
    """Describe a hang. Each rank's `tail` must hold its stack dump."""
    by_state: dict[str, list[int]] = {}
    for rank in ranks:
        by_state.setdefault(_state_in_hang(rank), []).append(rank.number)
    details = "\n\n".join(f"{format_ranks(numbers)} {state}" for state, numbers in by_state.items())
    stuck = [rank.number for rank in ranks if not rank.has_returned]
    facts = stack_facts([_frames(rank) for rank in ranks if not rank.has_returned])
    return RankFailure("hung", stuck, f"{format_ranks(stuck)} hung: {reason}", details, facts=facts)


def merge_hangs(first: RankFailure, second: RankFailure) -> RankFailure:
    """Merge two machines' reports of the same hang."""
    ranks = sorted({*first.ranks, *second.ranks})
    summary = f"{format_ranks(ranks)} hung:{first.summary.partition('hung:')[2]}"
    stack = " ".join(hang.facts["stack"] for hang in (first, second) if hang.facts)
    facts = second.facts | first.facts | ({"stack": stack} if stack else {})
    return RankFailure("hung", ranks, summary, f"{first.details}\n\n{second.details}", facts=facts)


def format_ranks(numbers: Sequence[int]) -> str:
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(map(str, sorted(numbers)))}"


def _state_in_hang(rank: RankHandle) -> str:
    if rank.has_returned:
        return "had finished."
    if rank.error is not None:
        return f"gave up waiting:\n{rank.error['traceback'].rstrip()}"
    stack = "\n".join(map(str, _frames(rank)))
    return f"waited at (most recent call last):\n{stack}" if stack else "gave no stack."


def _frames(rank: RankHandle) -> list[StackFrame]:
    if rank.error is None:
        return dumped_frames(rank.last_output)
    return [StackFrame(module, function, file, 0) for module, function, file in rank.error["stack"]]


def _headline(error: ErrorReport) -> str:
    # Paddle may put a C++ traceback before the message.
    message = error["message"].rpartition("Error Message Summary:")[2]
    line = next(
        (line.strip() for line in message.splitlines() if not _DECORATION_LINE.fullmatch(line)), ""
    )
    return f"{error['name']}: {line[:_LONGEST_SUMMARY]}" if line else error["name"]
