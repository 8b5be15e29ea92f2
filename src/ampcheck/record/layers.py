"""Records the dtypes that layers compute in, and on request their outputs, through hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

from paddle import nn

from ampcheck.paddle_internals.amp import amp_state, uses_master_gradients, white_list
from ampcheck.paddle_internals.fleet import parallel_linears
from ampcheck.paddle_internals.lookup import noting_missing
from ampcheck.paddle_internals.ops import wrapped_operation
from ampcheck.paddle_types import Layer, Nested, PaddleObject, Tensor
from ampcheck.record.hyperparameters import Amp
from ampcheck.record.placements import placement_word
from ampcheck.record.products import Product, watching_products
from ampcheck.record.recorder import DTYPE_NAMES, dtype_name, is_float
from ampcheck.record.trace import RankTrace, Setup

FUSED_NORMS = ("rms_norm", "fused_rms_norm_ext")
"""Ops that may gather the batch. Their layer may split it again, so its output shows nothing."""
_KINDS = {"softmax": (nn.Softmax,), "activation": (nn.Silu, nn.GELU)}


class LayerWatcher:
    """Watches the layers during one step."""

    def __init__(
        self,
        setup: Setup,
        seen: RankTrace,
        step: int,
        is_exempt: Callable[[str], bool],
        on_output: Callable[[str, Tensor], None] | None = None,
    ) -> None:
        """`is_exempt` takes a layer's name, and says whether it is meant to stay in fp32."""
        self._setup, self._seen, self._step = setup, seen, step
        self._is_exempt, self._on_output = is_exempt, on_output
        self._running: list[tuple[str, Layer]] = []
        self._recorded: set[tuple[int, str, str, str]] = set()
        self._with_products: set[str] = set()
        self._matmul_layers: tuple[PaddleObject, ...] = (nn.Linear, nn.Conv2D, nn.Conv3D)
        with noting_missing(seen.missing, "amp"):
            self._matmul_layers += parallel_linears()

    @contextlib.contextmanager
    def watching(self, layers: Mapping[str, Layer]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with noting_missing(self._seen.missing, "amp"):
                white_list()
                stack.enter_context(watching_products(self._record_product))
                stack.enter_context(
                    wrapped_operation("cross_entropy_with_softmax", self._wrap_cross_entropy)
                )
                for op in FUSED_NORMS:
                    stack.enter_context(wrapped_operation(op, self._wrap_fused_norm))
            for name, layer in layers.items():
                enter, leave = (
                    functools.partial(hook, name) for hook in (self._enter, self._leave)
                )
                stack.callback(layer.register_forward_pre_hook(enter).remove)
                stack.callback(layer.register_forward_post_hook(leave).remove)
            yield

    def _enter(self, name: str, layer: Layer, _inputs: Nested) -> None:
        self._running.append((name, layer))
        self._record_amp()

    def _record_amp(self) -> None:
        if not self._setup.amp.level:
            with noting_missing(self._seen.missing, "amp"):
                level, dtype = amp_state()
                if level != "O0":
                    master_grad = uses_master_gradients()
                    self._setup.amp = Amp(DTYPE_NAMES[dtype], level, master_grad)

    def _record_product(self, product: Product) -> None:
        if self._running and is_float(product.result):
            name, layer = self._running[-1]
            self._with_products.add(name)
            self._record_amp()
            is_own = product.is_promised and isinstance(layer, self._matmul_layers)
            self._record_dtype("matmul" if is_own else "product", name, product.result)

    def _wrap_cross_entropy(self, cross_entropy: Callable[..., Nested]) -> Callable[..., Nested]:
        """Wrap the op to note its dtype, which decides where noisy replays add noise."""

        def call(*arguments: PaddleObject) -> Nested:
            softmax, loss = cross_entropy(*arguments)
            self._record_dtype("cross-entropy", "", softmax)
            return softmax, loss

        return call

    def _wrap_fused_norm(self, norm: Callable[..., Nested]) -> Callable[..., Nested]:
        def call(*arguments: PaddleObject) -> Nested:
            results = norm(*arguments)
            if self._running and _has_whole_batch(arguments, results[0]):
                self._seen.probes.whole_batch.append(self._running[-1][0])
            return results

        return call

    def _leave(self, name: str, layer: Layer, inputs: Nested, output: Nested) -> None:
        self._running.pop()
        output = output[0] if isinstance(output, tuple | list) and output else output
        if not is_float(output):
            return
        if _has_whole_batch(inputs, output):
            self._seen.probes.whole_batch.append(name)
        # A subclass may use an op that is not watched. With no bias, its output has that dtype.
        is_unseen = isinstance(layer, self._matmul_layers) and name not in self._with_products
        if is_unseen and getattr(layer, "bias", None) is None:
            self._record_dtype("matmul", name, output)
        for kind, types in _KINDS.items():
            if isinstance(layer, types):
                self._record_dtype(kind, name, output)
        if self._on_output and name:
            self._on_output(name, output)

    def _record_dtype(self, kind: str, name: str, result: Tensor) -> None:
        if kind != "cross-entropy" and self._is_exempt(name):
            if kind in _KINDS:
                return
            kind = "product"
        if (entry := (self._step, kind, name, dtype_name(result))) not in self._recorded:
            self._recorded.add(entry)
            self._seen.computed.append(entry)


def _has_whole_batch(inputs: Nested, output: Tensor) -> bool:
    """Return whether each data-parallel rank computed more than its own rows of the batch."""
    if not (is_float(output) and output.is_dist()):
        return False
    tensors = [tensor for tensor in (*inputs[:1], output) if is_float(tensor) and tensor.is_dist()]
    splits = {placement_word(tensor.placements[0]) for tensor in tensors}
    return not output.placements[0].is_shard() or len(splits) > 1
