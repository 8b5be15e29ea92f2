"""A minimal job that exercises AMP and a collective, for `ampcheck doctor` and the soak test."""

TARGET = f"{__name__}:add_ranks_in_fp16"


def add_ranks_in_fp16(_: object) -> dict[str, float | bool]:
    import paddle
    import paddle.distributed as dist

    value = paddle.full([1, 1], dist.get_rank() + 1.0)
    with paddle.amp.auto_cast(dtype="float16"):
        total = paddle.matmul(value, paddle.ones([1, 1]))
    if dist.get_world_size() > 1:
        dist.all_reduce(total)
    return {"total": total.astype("float32").item(), "is_fp16": total.dtype == paddle.float16}


def expected_results(ranks: int) -> list[object]:
    return [{"total": ranks * (ranks + 1) / 2, "is_fp16": True}] * ranks
