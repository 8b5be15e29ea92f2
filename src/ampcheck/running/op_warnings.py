"""Notices when a model or script runs an op with placements that are known to go wrong."""

import contextlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from ampcheck import known_bugs
from ampcheck.cases.recipe import RunSpec
from ampcheck.cases.terms import IN_DYGRAPH
from ampcheck.cpu_half.cuda_kernels import OTHER_ON_CUDA
from ampcheck.launch import Job, Launcher, RankFailure, Unavailable, paddle_build
from ampcheck.record.op_calls import OpCall
from ampcheck.running.runs import TRAIN, payload_of


def noting(file: Path) -> contextlib.AbstractContextManager[None]:
    """On a rank, append each bug's first call to `file` before making it, since it may crash."""
    from ampcheck.record.op_watcher import watching

    signs = [sign for sign in known_bugs.op_signs(paddle_build().version) if sign.ops]
    noted: set[str] = set()

    def see(call: OpCall) -> None:
        for sign in signs:
            # A sign may not expect these arguments, or the op itself may be about to refuse them.
            with contextlib.suppress(TypeError, IndexError, ValueError, ZeroDivisionError):
                if sign.bug not in noted and sign.hits(call):
                    noted.add(sign.bug)
                    with file.open("a") as lines:
                        lines.write(json.dumps([sign.bug, str(call)]) + "\n")

    # Where Paddle composes one of these from other ops, those are watched.
    return watching({op for sign in signs for op in sign.ops} - set(OTHER_ON_CUDA), see)


def notes_in(file: Path, fixed: tuple[str, ...] = ()) -> list[str]:
    calls = dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}
    bugs = [known_bugs.BUGS_BY_ID[name] for name in sorted(calls) if name not in fixed]
    return [
        f"It runs {calls[bug.id]}, which meets Paddle's known bug {bug.id}. {bug.effect} "
        f"Workaround: {bug.workaround}"
        for bug in bugs
    ]


def notes_on(launcher: Launcher, spec: RunSpec, logs: Path) -> list[str]:
    """Train the case's first step in dygraph mode, and return a note for each op bug it meets."""
    case = spec.case.twins().get(IN_DYGRAPH, spec.case).without("resume")
    if case.ranks == 1:
        return []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "calls")
        payload = payload_of(replace(spec, case=case, watch_step=0), op_calls_file=str(file))
        job = Job(TRAIN, payload, case.ranks, logs, stall_seconds=spec.stall_seconds)
        with contextlib.suppress(RankFailure, Unavailable):  # as the case itself may have
            launcher.run(job)
        return notes_in(file)
