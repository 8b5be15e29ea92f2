"""Decides which faults of an op's trial are expected: a known bug's, or a recorded refusal."""

import re
from dataclasses import dataclass

from ampcheck.cpu_half.cuda_kernels import OTHER_ON_CUDA
from ampcheck.known_bugs import observed
from ampcheck.known_bugs.ops import OpSign
from ampcheck.ops.property import TrialFailure
from ampcheck.ops.trials import OpTrial
from ampcheck.paddle_versions import is_within
from ampcheck.thresholds import KNOWN_VALUE_RTOL, OP_RTOL

_FROM_CPP = re.compile(r"raised \w+: \(\w+\)")
# What an op that this device, or an older Paddle, lacks raises on one rank.
_NO_KERNEL = re.compile(r"\(NotFound\)|only supports GPU")
_NO_API = re.compile(r"module 'paddle[\w.]*' has no attribute|unexpected keyword argument")


@dataclass(frozen=True)
class Excuses:
    """Excuses a fault only if it is the one that is recorded for its trial.

    Older releases and a GPU's errors were not recorded. There the fault must be of the bug's kind,
    and an exception must come from C++.
    """

    signs: list[OpSign]
    version: str = observed.RELEASE
    is_gpu: bool = False

    def bug_behind(self, trial: OpTrial, fault: TrialFailure) -> OpSign | None:
        if self.is_gpu and (found := self.overrun_by(trial)):
            return found if fault.kind != "reference" else None
        for sign in self.signs:
            if self.is_gpu and sign.ops and trial.test in OTHER_ON_CUDA:
                continue
            if sign.explains(trial.call, fault.kind, fault.where) and (
                sign.varies_in(fault.kind, fault.where)
                or _is_recorded(sign.bug, trial, fault)
                or self._was_not_recorded(fault)
            ):
                return sign
        return None

    def overrun_by(self, trial: OpTrial) -> OpSign | None:
        """Return the bug that gives this trial's kernel shapes that do not fit, if any.

        A CPU kernel may notice, and raise. A CUDA kernel goes out of bounds, with any result.
        """
        for sign in self.signs:
            recorded = observed.record_of(sign.bug).get(f"{trial.test}|{trial.sample.text}", ())
            overruns = sign.is_fatal or any("(OutOfRange)" in result for result in recorded)
            if overruns and sign.hits(trial.call):
                return sign
        return None

    def is_unsupported(self, trial: OpTrial, fault: TrialFailure) -> bool:
        if fault.kind not in ("refused", "reference"):
            return False
        if _is_recorded(observed.UNSUPPORTED, trial, fault):
            return True
        if fault.kind == "refused":
            return self._was_not_recorded(fault)
        lacks_kernel = (self.is_gpu or self._is_older) and _NO_KERNEL.search(fault.message)
        return bool(lacks_kernel or (self._is_older and _NO_API.search(fault.message)))

    @property
    def _is_older(self) -> bool:
        return is_within(self.version, f"<{observed.RELEASE}")

    def _was_not_recorded(self, fault: TrialFailure) -> bool:
        if fault.exception:
            return (self._is_older or self.is_gpu) and bool(_FROM_CPP.search(fault.message))
        return self._is_older


def _is_recorded(bug: str, trial: OpTrial, fault: TrialFailure) -> bool:
    tolerance = max(OP_RTOL[trial.precision[:4]], KNOWN_VALUE_RTOL)
    arguments, _, variant = trial.name.partition("|")
    subject = f"{trial.sample.op}|{arguments}"
    return observed.is_recorded(bug, subject, variant, fault.fingerprint, tolerance)
