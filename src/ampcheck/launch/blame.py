"""Which ranks caused a job's failure, and how to say so."""

import re
import signal
from collections.abc import Sequence
from typing import Any

from ampcheck.errors import AmpcheckError, SetupError, UsageError
from ampcheck.launch.handle import RankHandle
from ampcheck.launch.job import RankFailure
from ampcheck.launch.processes import describe_exit, signal_name
from ampcheck.launch.stacks import Frame, cpp_calls, dumped_frames, facts_of

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Socket (unexpectedly )?closed|Broken pipe|TIMEOUT"
    r"|Timed out waiting|TCP (send|receive) error|remote process exit|ncclRemoteError"
)
_CRASH_REPORT = re.compile(r"Fatal Python error|-+\nC\+\+ Traceback")
_CPP_ORIGIN = re.compile(r"\(at (?:\S*/)?(\S+):\d+\)")
_FRAMING = re.compile(r"[-{\s]*|\(External\)\s*|\s*====.*")
_LINES_OF_OUTPUT = 30
_LONGEST_SUMMARY = 300


def only_lost_a_peer(rank: RankHandle) -> bool:
    """Whether this failed rank's complaint is that another one went away or never came."""
    if rank.error is not None:
        return not rank.error["blame"] and bool(_LOST_PEER.search(rank.error["message"]))
    # Gloo throws on threads of its own too, and that aborts the process.
    last_words = rank.last_output.partition("terminate called")[2]
    return rank.exit_code == -signal.SIGABRT and bool(_LOST_PEER.search(last_words))


def error_for_caller(error: dict[str, Any]) -> AmpcheckError | None:
    """The user's or the machine's fault needs no traceback, and is no failure of the job."""
    kind = {"usage": UsageError, "setup": SetupError}.get(error["blame"])
    return kind(error["message"]) if kind else None


def failure_of(culprits: Sequence[RankHandle]) -> AmpcheckError:
    first = culprits[0]
    if first.error is not None:
        headline = _headline(first.error)
        alike = [
            rank.number for rank in culprits if rank.error and _headline(rank.error) == headline
        ]
        summary = f"{name_ranks(alike)} raised {headline}"
        facts = {"exception": first.error["name"]} | facts_of([_frames(first)])
        if origins := _CPP_ORIGIN.findall(first.error["message"]):
            facts["origin"] = origins[-1]
        failure = RankFailure("raised", alike, summary, first.error["traceback"], facts=facts)
        return error_for_caller(first.error) or failure
    code = first.exit_code
    assert code is not None
    alike = [rank.number for rank in culprits if rank.exit_code == code]
    summary = f"rank {first.number} {describe_exit(code)}"
    if code == -signal.SIGKILL:
        summary += ", which is how Linux ends a process when memory runs out"
    facts = facts_of([_frames(first)]) | ({"signal": signal_name(-code)} if code < 0 else {})
    status = 128 - code if code < 0 else code or 1
    return RankFailure("died", alike, summary, _account_of_death(first), status, facts)


def _account_of_death(rank: RankHandle) -> str:
    frames, calls = _frames(rank), cpp_calls(rank.last_output)
    before = _CRASH_REPORT.split(rank.last_output)[0] if frames else rank.last_output
    lines = before.strip().splitlines()[-_LINES_OF_OUTPUT:]
    sections: dict[str, Sequence[object]] = {
        "The last line of your own code": [frame for frame in frames if frame.is_users][-1:],
        "Its Python stack (most recent call last)": frames,
        "Its last C++ calls": [f"  {call}" for call in calls],
        "Its last output": [line[:_LONGEST_SUMMARY] for line in lines],
    }
    told = ("\n".join([f"{title}:", *map(str, rows)]) for title, rows in sections.items() if rows)
    return "\n".join(told) or "It wrote nothing."


def hang_of(ranks: Sequence[RankHandle], reason: str) -> RankFailure:
    """Each rank's `tail` must hold what it wrote when asked for its stack."""
    by_state: dict[str, list[int]] = {}
    for rank in ranks:
        by_state.setdefault(_state_in_hang(rank), []).append(rank.number)
    details = "\n\n".join(f"{name_ranks(numbers)} {state}" for state, numbers in by_state.items())
    stuck = [rank.number for rank in ranks if not rank.has_returned]
    facts = facts_of([_frames(rank) for rank in ranks if not rank.has_returned])
    return RankFailure("hung", stuck, f"{name_ranks(stuck)} hung: {reason}", details, facts=facts)


def joined_hangs(first: RankFailure, second: RankFailure) -> RankFailure:
    """One hang from the accounts of two machines."""
    ranks = sorted({*first.ranks, *second.ranks})
    summary = f"{name_ranks(ranks)} hung:{first.summary.partition('hung:')[2]}"
    stack = " ".join(hang.facts["stack"] for hang in (first, second) if hang.facts)
    facts = second.facts | first.facts | ({"stack": stack} if stack else {})
    return RankFailure("hung", ranks, summary, f"{first.details}\n\n{second.details}", facts=facts)


def name_ranks(numbers: Sequence[int]) -> str:
    return f"rank{'s' * (len(numbers) != 1)} {', '.join(map(str, sorted(numbers)))}"


def _state_in_hang(rank: RankHandle) -> str:
    if rank.has_returned:
        return "had finished."
    if rank.error is not None:
        return f"gave up waiting:\n{rank.error['traceback'].rstrip()}"
    stack = "\n".join(map(str, _frames(rank)))
    return f"waited at (most recent call last):\n{stack}" if stack else "gave no stack."


def _frames(rank: RankHandle) -> list[Frame]:
    if rank.error is None:
        return dumped_frames(rank.last_output)
    return [Frame(module, function, file, 0) for module, function, file in rank.error["stack"]]


def _headline(error: dict[str, Any]) -> str:
    # Paddle may put a C++ traceback before what it has to say.
    message = error["message"].rpartition("Error Message Summary:")[2]
    line = next((line.strip() for line in message.splitlines() if not _FRAMING.fullmatch(line)), "")
    return f"{error['name']}: {line[:_LONGEST_SUMMARY]}" if line else str(error["name"])
