"""Which combinations can run, and why the others cannot."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ampcheck.cases.axes import AXES
from ampcheck.cases.case import Case, parse_case
from ampcheck.cases.features import FEATURES
from ampcheck.cases.model_refs import ABILITIES, MODELS, UNDER_MOMENTUM, ModelRef
from ampcheck.errors import UsageError
from ampcheck.launch import MAX_RANKS


def checked_case(text: str, models: Mapping[str, ModelRef] = MODELS) -> Case:
    """Parse a current or former name. Raise UsageError if the case cannot run."""
    try:
        case = parse_case(text, models)
    except UsageError:
        from ampcheck.cases.names import Renames  # former names, and PaddleNLP's

        case = parse_case(Renames().resolve(text), models)
    if reason := refusal(case, models[case.model]):
        raise UsageError(f"{case} cannot run: {reason}.")
    return case


def refusal(case: Case, model: ModelRef) -> str | None:
    """Return the first reason why the case cannot run, or None."""
    reasons = (
        _configuration_problems(case),
        _unmet_requirements(case),
        _model_problems(case, model),
        _feature_conflicts(case),
    )
    return next((reason for group in reasons for reason in group), None)


def other_layout(case: Case) -> Case | None:
    """Return a case on as many ranks that splits its tensors differently, if there is one."""
    plain = replace(case.without("submesh", "alltoall"), sp=False, zero=0)
    rules_out_zero = case.model in MODELS and "zero" in MODELS[case.model].ruled_out
    zero = 0 if case.has("groups") or rules_out_zero else 1
    if case.tp > 1:
        return replace(plain, dp=case.dp * case.tp, tp=1, zero=zero)
    if case.pp > 1:
        return replace(plain, dp=case.dp * case.pp, pp=1, zero=zero)
    if case.dp % 2 == 0 and case.model in MODELS and "tp" in MODELS[case.model].supports:
        return replace(plain, dp=case.dp // 2, tp=2)
    if case.zero:
        return plain
    return replace(plain, zero=zero) if case.dp > 1 and zero else None


def uneven_batches(case: Case, rows: int) -> Iterator[str]:
    """Yield the reason if the case, or the layout that saves its checkpoint, cannot split rows."""
    for layout in (case, other_layout(case) if case.has("relayout", "resave") else None):
        if layout and rows % (parts := layout.dp * layout.micro_batches):
            yield (
                f"{layout.layout or 'accum'} splits each batch {parts} ways, and {case.model}'s "
                f"has {rows} rows. Use a smaller dp, or a multiple of {parts} rows"
            )


def _configuration_problems(case: Case) -> Iterator[str]:
    if case.ranks > MAX_RANKS:
        yield f"it needs {case.ranks} ranks, and the limit is {MAX_RANKS}"
    if case.sp and case.tp == 1:
        yield "sequence parallelism splits over the tensor-parallel ranks, so add tp2"
    if case.zero and case.dp == 1:
        yield "sharding splits over the data-parallel ranks, so add dp2"
    if case.zero == 3 and case.tp > 1:
        yield "Paddle's stage 3 cannot shard a parameter that tensor parallelism has split"
    if case.cp > 1 and (case.pp > 1 or case.sp or case.has("static", "loader", "resume", "fleet")):
        yield "context parallelism is not tested with pp, sp, static, loader, resume or fleet"
    if case.has("fleet") and case.pp > 1 and not case.schedule:
        yield "fleet runs a pipeline only under a schedule, so add 1f1b"
    if case.has("fleet") and case.has("vpp") and case.pp == 2:
        yield "fleet interleaves only more than two stages, so use pp4"
    if case.has("fleet") and case.has("overflow") and case.ranks == case.dp and not case.zero:
        yield "DataParallel spreads a real overflow to every rank, so add tp2 or zero1"
    if case.has("relayout") and case.ranks > 1 and not other_layout(case):
        yield "relayout has no other layout to come from, so add tp2"
    if case.dtype == "fp32" and (case.level or case.mastergrad):
        yield "levels and master gradients belong to AMP, so add fp16 or bf16"
    if case.mastergrad and case.level != "O2":
        yield "Paddle keeps master gradients at O2 only"


def _unmet_requirements(case: Case) -> Iterator[str]:
    for word in sorted(case.features):
        yield from (f"{word} {need.otherwise}" for need in case.unmet_needs(word))


def _model_problems(case: Case, model: ModelRef) -> Iterator[str]:
    required: dict[str, bool] = dict.fromkeys(case.features, True)
    required |= {axis.word: case.degree(axis) > 1 for axis in AXES if axis.needs_ability}
    required |= {"sp": case.sp, "schedules": bool(case.schedule), "accum": case.micro_batches > 1}
    for ability, need in ABILITIES.items():
        if required.get(ability) and ability not in model.supports:
            yield f"{model.name} does not support {ability}, which needs {need}"
    if model.rows:
        yield from uneven_batches(case, model.rows)
    steps_bf16 = (case.dtype, case.level) == ("bf16", "O2")
    if model.name in UNDER_MOMENTUM and steps_bf16 and not case.has("sgd"):
        yield f"{model.name} uses Momentum, which has no bf16 kernel on CUDA, so add sgd"
    for word in model.ruled_out:
        if case.zero if word == "zero" else word in case.features:
            yield f"{model.name} brings its own optimizer or scaler, which rules out {word}"


def _feature_conflicts(case: Case) -> Iterator[str]:
    for word in sorted(case.features):
        feature = FEATURES[word]
        for other in sorted(case.features - {word}):
            if feature.one_of and feature.one_of == FEATURES[other].one_of:
                yield f"{word} and {other} exclude each other, so keep one"
            if other in feature.excludes:
                yield feature.excludes[other]
        if case.has("static") and not feature.static:
            yield f"{word} is tested in dygraph mode only"
        if feature.needs_schedule and not case.schedule:
            yield f"{word} belongs to pipeline schedules, so add pp2-1f1b"
        if case.schedule and not feature.scheduled:
            yield f"{word} is not tested with pipeline schedules"
