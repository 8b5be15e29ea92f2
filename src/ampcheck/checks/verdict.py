"""Findings, and the verdict on one test."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from ampcheck.cases.case import Case

Outcome = Literal["pass", "fail", "inconclusive", "known-bug", "error", "skip"]
Kind = Literal["case", "op", "script", "test"]
OpResult = Literal["right", "wrong", "crashes", "unsupported"]
CulpritKind = Literal["overflow", "underflow", "nan", "precision"]
Facts = dict[str, str | float | int]


@dataclass(frozen=True)
class Finding:
    """A problem that a check found."""

    check: str
    """The check that found it, such as "gradients"."""
    kind: str
    """A stable word for the property within its check, such as "mismatch"."""
    message: str
    step: int | None = None
    """The first step that shows it."""
    parameter: str | None = None
    ranks: tuple[int, ...] = ()
    known_bug: str | None = None
    """The id of the Paddle bug that explains it."""
    facts: Facts = field(default_factory=dict, hash=False)
    """What the message says, for programs: "error", "floor", "bound", "exception" and the like."""
    inconclusive: bool = False
    """It reports evidence that is missing or proves nothing, and says what would settle it."""

    @property
    def code(self) -> str:
        return f"{self.check}/{self.kind}"

    def __str__(self) -> str:
        where = [f"step {self.step}"] if self.step is not None else []
        where += [self.parameter] if self.parameter else []
        where += [f"ranks {','.join(map(str, self.ranks))}"] if self.ranks else []
        bug = f" (known bug {self.known_bug})" if self.known_bug else ""
        return f"[{self.code}] {', '.join(where)}{': ' if where else ''}{self.message}{bug}"


@dataclass(frozen=True)
class Culprit:
    """The first op that is wrong given its own inputs."""

    kind: CulpritKind
    op: str
    """Such as "matmul", also for an operator, or a PyLayer's class. Empty for a wrong input."""
    direction: Literal["forward", "backward", "update"] = "forward"
    layer: str = ""
    """The innermost running layer, as `named_sublayers` names it. It is empty outside them."""
    layer_class: str = ""
    """It is also set for the network itself, whose name is empty."""
    line: str = ""
    """The user's own line, such as "train.py:12"."""
    step: int = 0
    rank: int = 0
    dtype: str = ""
    """Of the wrong result: "fp16", "bf16" or "fp32"."""
    value: float = 0.0
    """The result's worst element."""
    fp32_value: float = 0.0
    """That element when the op runs in fp32 on the same inputs."""
    error: float = 0.0
    """The distance of the whole result from fp32's, relative to the norm of fp32's."""
    shown_by: str = ""
    """Which later op turns this one's small error into a large one, as a clause."""
    is_amp: bool = True
    """False if fp32 fails too, so that no change of precision helps."""


@dataclass(frozen=True)
class LayerError:
    """One layer at the culprit's step. An error is relative to fp32, and may be infinite."""

    layer: str
    total: float
    """The error of its output, including what it inherits from earlier layers."""
    own: float
    """The largest error of one of its own ops, given that op's inputs."""


@dataclass(frozen=True)
class Peak:
    """The largest magnitude in a layer's half-precision results."""

    layer: str
    value: float
    step: int


@dataclass(frozen=True)
class Cure:
    """What `ampcheck cure` found."""

    change: str
    """Such as "clock kept in fp32". It is empty if no cure was proved."""
    lines: str = ""
    """The code to paste. A comment above each piece says where it goes."""
    half_share: float = 0.0
    """The share of the matmul and convolution work that stays in half precision."""
    rejected: dict[str, str] = field(default_factory=dict)
    """Why each other change that was tried did not work."""
    runs: int = 0
    """How often the script ran in all."""


@dataclass
class Verdict:
    """The result of one case. Losses may be NaN or infinite."""

    case: str
    verdict: Outcome
    model: str = ""
    layout: str = ""
    """Such as "dp2-zero2"; empty on one rank."""
    precision: str = ""
    """Such as "fp32" or "bf16-O2-mastergrad"."""
    features: list[str] = field(default_factory=list)
    """The remaining words of the name."""
    losses: list[float] = field(default_factory=list)
    baseline_losses: list[float] = field(default_factory=list)
    loss_band: list[float] = field(default_factory=list)
    """How far each step's loss may lie from the baseline's."""
    loss_scales: list[float] = field(default_factory=list)
    """The scale that each step used; empty without a scaler."""
    findings: list[Finding] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    """The error that came nearest to its bound, by the name of the bound."""
    usage: dict[str, float] = field(default_factory=dict)
    """The same errors as shares of their bounds. Above 1 is a failure."""
    layer_errors: dict[str, float] = field(default_factory=dict)
    """Each parameter's largest relative gradient error, in the model's order."""
    culprit: Culprit | None = None
    """Where half precision first goes wrong. Only a failed run is searched for it."""
    cure: Cure | None = None
    layers: list[LayerError] = field(default_factory=list)
    """The errors at the culprit's step and rank, in the order in which the layers ran."""
    peaks: list[Peak] = field(default_factory=list)
    """The layers whose outputs came nearest to fp16's limit over all steps, the nearest first."""
    notes: list[str] = field(default_factory=list)
    """The diagnosis, the reason for a skip, and other remarks for the reader."""
    command: str = ""
    """The command that repeats this case."""
    log_dir: str = ""
    seconds: float = 0.0
    kind: Kind = "case"
    checks_run: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    """Why each other check did not run."""
    floors: dict[str, float] = field(default_factory=dict)
    """How far fp32 itself moves under half-precision noise, keyed like `errors`."""
    bounds: dict[str, float] = field(default_factory=dict)
    """The limit that applied to each error, keyed like `errors`."""
    patches: list[str] = field(default_factory=list)
    """The patches that were applied to Paddle."""
    digests: dict[str, str] = field(default_factory=dict)
    """Hashes of each step's loss, gradients and weights, in the order that training made them."""
    by_precision: dict[str, OpResult] = field(default_factory=dict)
    """What an op does in each precision."""
    results: dict[str, str] = field(default_factory=dict)
    """Each trial of an op, or claim of a contract, by name. A trial that was not drawn is absent.

    A result is "right", "unsupported", "withheld", "varies" (from run to run), "wrong" or
    "crashes". The id of its known bug follows after a space, and what it got after a colon.
    """

    @property
    def worst_usage(self) -> float:
        return max(self.usage.values(), default=0.0)


class Identity(TypedDict):
    """The fields of a Verdict that name its case."""

    case: str
    model: str
    layout: str
    precision: str
    features: list[str]


def identity(case: Case) -> Identity:
    return Identity(
        case=case.name,
        model=case.model,
        layout=case.layout,
        precision=case.precision,
        features=case.feature_words,
    )
