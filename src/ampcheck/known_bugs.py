"""The registry of Paddle's known bugs, and which findings each explains."""

from ampcheck.case import Case
from ampcheck.verdict import Verdict


def explain(verdict: Verdict, case: Case, version: str, patches: tuple[str, ...]) -> None:
    pass
