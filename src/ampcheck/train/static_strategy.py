"""Translates a case's features into the options of dist.to_static."""

import paddle
import paddle.distributed as dist

from ampcheck.cases import recipe as constants
from ampcheck.cases.axes import PADDLE_DTYPES
from ampcheck.cases.case import Case
from ampcheck.paddle_internals.lookup import setting
from ampcheck.paddle_types import Strategy

_SCHEDULE_MODES = {
    "fthenb": "FThenB", "1f1b": "1F1B", "vpp": "VPP", "zbh1": "ZBH1", "zbvpp": "ZBVPP"
}  # fmt: skip
_KEEP_MATMULS = {"main_ops": ["matmul"], "num": -1, "pre_ops": [], "suf_ops": []}


def strategy_for(case: Case, initial_scale: float, block_type: str) -> Strategy:
    strategy = dist.Strategy()
    if case.level:
        amp = strategy.amp
        amp.enable, amp.dtype, amp.level = True, PADDLE_DTYPES[case.dtype], case.level
        amp.use_master_grad, amp.init_loss_scaling = case.mastergrad, initial_scale
        amp.incr_every_n_steps, amp.incr_ratio = constants.GROW_AFTER, constants.GROW_BY
        amp.decr_every_n_nan_or_inf = constants.BACK_OFF_AFTER
        amp.decr_ratio = constants.BACK_OFF_BY
        amp.custom_white_list, amp.custom_black_list = map(list, constants.custom_lists(case))
    if case.schedule:
        pipeline = strategy.pipeline
        pipeline.enable, pipeline.schedule_mode = True, _SCHEDULE_MODES[case.schedule]
        pipeline.pp_degree, pipeline.accumulate_steps = case.pp, case.micro_batches
        if case.chunks > case.pp:
            pipeline.vpp_degree, pipeline.vpp_seg_method = case.chunks // case.pp, block_type
        pipeline.split_backward = case.has("splitbackward")
        pipeline.enable_send_recv_overlap = case.has("sendoverlap")
        if case.has("syncshared"):
            pipeline.auto_parallel_sync_shared_params = True
    elif case.micro_batches > 1:
        strategy.gradient_merge.enable = True
        strategy.gradient_merge.k_steps = case.micro_batches
    if case.has("tensorfusion"):
        strategy.sharding.enable_tensor_fusion = True
        strategy.sharding.enable_overlap = case.has("zerooverlap")
    if case.has("recompute"):
        recompute = setting(strategy, "recompute")
        recompute.enable = True
        recompute.refined_ops_patterns = [_KEEP_MATMULS] * case.has("refined")
    if case.has("tpoverlap", "splitloss"):
        splitting = setting(strategy, "mp_optimization")
        splitting.allreduce_matmul_grad_overlapping = case.has("tpoverlap")
        splitting.replace_with_parallel_cross_entropy = case.has("splitloss")
    return strategy


def prepare_process(case: Case) -> None:
    """Apply the options that Paddle reads from flags and from fleet, not from the strategy."""
    if case.has("cinn"):
        paddle.set_flags({"FLAGS_use_cinn": True})
    if case.has("splitloss"):  # its pass asks fleet for the tensor-parallel group
        hybrid = dist.fleet.DistributedStrategy()
        hybrid.hybrid_configs = {"dp_degree": case.dp, "mp_degree": case.tp, "pp_degree": case.pp}
        dist.fleet.init(is_collective=True, strategy=hybrid)
