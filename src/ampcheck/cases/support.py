"""Which combinations can run, and why the others cannot."""

from collections.abc import Iterator, Mapping

from ampcheck.cases.case import RESUME_VARIANTS, SCHEDULES, Case, parse_case
from ampcheck.cases.model_refs import ABILITIES, MODELS, ModelRef
from ampcheck.errors import UsageError
from ampcheck.launch import MAX_RANKS

_ONE_OF = [
    {"parallelize", "shardlayer"},
    SCHEDULES,
    {"underflow", "biggrad"},
    {"minimize", "unscale"},
    RESUME_VARIANTS - {"relayout"},
]
_NEEDS_AMP = ("lists", "nested", "contracts")
_NEEDS_O2 = ("excluded", "nopromote", "legacylinear")
_NEEDS_SCALER = ("overflow", "underflow", "minimize", "unscale")
_NEEDS_MESH = ("static", "parallelize", "shardlayer", "lazy", "loader", "relayout", "peek")
_ONLY_DYGRAPH = (
    *("nested", "nopromote", "minimize", "unscale", "release", "peek", "nonreentrant"),
    *("excluded", "groups", "dropout", "resume", "lazy", "loader", "recompute"),
    *("parallelize", "tied", "submesh"),
)
_NOT_WITH_SCHEDULES = (
    *("parallelize", "loader", "dropout", "ragged", "resume", "submesh", "nested", "peek"),
)


def checked_case(text: str, models: Mapping[str, ModelRef] = MODELS) -> Case:
    try:
        case = parse_case(text, models)
    except UsageError:
        from ampcheck.cases.names import Renames  # former names, and PaddleNLP's

        case = parse_case(Renames().resolve(text), models)
    if reason := refusal(case, models[case.model]):
        raise UsageError(f"{case} cannot run: {reason}.")
    return case


def refusal(case: Case, model: ModelRef) -> str | None:
    reasons = (_of_layout(case), _of_precision(case), _of_model(case, model), _of_features(case))
    return next((reason for group in reasons for reason in group), None)


def _of_layout(case: Case) -> Iterator[str]:
    if case.ranks > MAX_RANKS:
        yield f"it needs {case.ranks} ranks, and the limit is {MAX_RANKS}"
    if case.sp and case.tp == 1:
        yield "sequence parallelism splits over the tensor-parallel ranks, so add tp2"
    if case.zero and case.dp == 1:
        yield "sharding splits over the data-parallel ranks, so add dp2"
    if case.zero == 3 and case.tp > 1:
        yield "Paddle's stage 3 cannot shard a parameter that tensor parallelism has split"
    if case.ranks == 1:
        yield from (
            f"{word} needs several ranks, so add dp2" for word in _NEEDS_MESH if case.has(word)
        )
    if case.schedule and case.pp == 1:
        yield f"{case.schedule} is a pipeline schedule, so add pp2"
    if case.has("submesh") and case.tp != 2:
        yield "submesh puts two groups of experts on two tensor-parallel ranks, so use tp2"


def _of_precision(case: Case) -> Iterator[str]:
    if case.dtype == "fp32" and (case.level or case.mastergrad):
        yield "levels and master gradients belong to AMP, so add fp16 or bf16"
    if case.mastergrad and case.level != "O2":
        yield "Paddle keeps master gradients at O2 only"
    for words, holds, need in (
        (_NEEDS_AMP, case.level, "belongs to AMP, so add fp16 or bf16"),
        (_NEEDS_O2, case.level == "O2", "has an effect at O2 only"),
        (_NEEDS_SCALER, case.dtype == "fp16", "belongs to loss scaling, which only fp16 uses"),
    ):
        yield from (f"{word} {need}" for word in words if case.has(word) and not holds)
    if case.has("underflow") and case.level == "O2" and not case.mastergrad:
        yield "O2 unscales gradients in fp16, where they underflow by design, so add mastergrad"


def _of_model(case: Case, model: ModelRef) -> Iterator[str]:
    asked = {"tp": case.tp > 1, "pp": case.pp > 1, "sp": case.sp, "schedules": bool(case.schedule)}
    asked["accum"] = case.micro_batches > 1
    for ability, need in ABILITIES.items():
        if asked.get(ability, case.has(ability)) and ability not in model.supports:
            yield f"{model.name} does not support {ability}, which needs {need}"


def _of_features(case: Case) -> Iterator[str]:
    for words in _ONE_OF:
        if len(both := sorted(case.features & words)) > 1:
            yield f"{both[0]} and {both[1]} exclude each other, so keep one"
    if case.has("static"):
        yield from (
            f"{word} is tested in dygraph mode only" for word in _ONLY_DYGRAPH if case.has(word)
        )
    if case.schedule:
        yield from (
            f"{word} is not tested with pipeline schedules"
            for word in _NOT_WITH_SCHEDULES
            if case.has(word)
        )
    if case.has("contracts") and (
        case.pp > 1 or case.zero or case.mastergrad or case.has("static")
    ):
        yield "contracts brings its own optimizers, so drop pp, zero, mastergrad and static"
    if case.has("groups") and case.zero:
        yield "Paddle's sharding stages do not take parameter groups"
    if case.has("groups") and case.has("parallelize"):
        yield "dist.parallelize drops an optimizer's parameter groups"
    if case.has("groups") and case.has("minimize"):
        yield "Paddle's Optimizer.minimize does not take parameter groups"
    if case.has("groups") and case.has("clip"):
        yield "Paddle clips each parameter group by its own norm, so there is no global norm"
    if case.has("parallelize") and case.sp:
        yield "parallelize's sequence-parallel plans need a model written for their transposes"
    if case.has("parallelize") and case.zero > 1 and case.mastergrad:
        yield "dist.parallelize adds the sharding hooks before amp.decorate turns master_grad on"
    if case.has("dropout") and case.has("relayout", "ref64"):
        yield "dropout masks depend on the layout and the dtype, so there would be no baseline"
