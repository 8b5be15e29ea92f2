"""A change to a script's AMP that is made from outside, and what the ranks report about it."""

from dataclasses import dataclass, field

REPORT = "change-rank{rank}"
"""The file in the scratch folder that holds a rank's `ChangeReport`."""

HELPERS = {
    "to_fp32": """\
import fnmatch
import types

import paddle


def to_fp32(value):
    if type(value) in (list, tuple):
        return type(value)(map(to_fp32, value))
    if type(value) is dict:
        return {key: to_fp32(item) for key, item in value.items()}
    is_half = paddle.is_tensor(value) and value.dtype in (paddle.float16, paddle.bfloat16)
    return value.astype("float32") if is_half else value""",
    "keep_in_fp32": '''\
def keep_in_fp32(network, patterns):
    """Make the layers whose names match compute in fp32, and return them."""

    def forward(layer, *args, **kwargs):
        with paddle.amp.auto_cast(enable=False):
            return type(layer).forward(layer, *to_fp32(args), **to_fp32(kwargs))

    layers = []
    for name, layer in network.named_sublayers(include_self=True):
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            layer.forward = types.MethodType(forward, layer)
            layers.append(layer)
    return layers''',
    "return_fp32": '''\
def return_fp32(*layers):
    """Cast these layers' outputs to fp32."""
    for layer in layers:
        if isinstance(layer, (paddle.nn.LayerList, paddle.nn.LayerDict)):
            return_fp32(*layer.children())
        layer.register_forward_post_hook(lambda layer, inputs, output: to_fp32(output))''',
    "keep_own_code_in_fp32": '''\
def keep_own_code_in_fp32(network, patterns):
    """Give fp32 values to the layers whose names match. Their sublayers keep using AMP."""
    for name, layer in network.named_sublayers(include_self=True):
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            layer.register_forward_pre_hook(lambda layer, inputs: to_fp32(inputs))
            return_fp32(*layer.children())''',
}
"""Source text, so that the ranks run the very lines that the user is told to paste."""
BETWEEN_HELPERS = "\n\n\n"


@dataclass(frozen=True)
class Change:
    """Each field that is left empty keeps the script's own choice."""

    black_list: tuple[str, ...] = ()
    fp32_layers: tuple[str, ...] = ()
    """Patterns of layers' names. An outermost layer, which has no name, goes by its class."""
    fp32_code: tuple[str, ...] = ()
    """The same for layers whose own code gets fp32 values, while their sublayers keep using AMP."""
    fp32_outputs: bool = False
    """Cast the networks' outputs, for the code outside any layer."""
    master_weight: bool = False
    master_grad: bool = False
    loss_scale: float = 0.0
    level: str = ""
    dtype: str = ""
    """Paddle's name, such as "bfloat16"."""
    completes_amp: bool = False
    """Add the auto_cast, decorate and scaler that the precision needs and the script lacks."""

    def __str__(self) -> str:
        parts = [
            self.black_list and f"{', '.join(self.black_list)} on the black list",
            self.fp32_layers and f"layer {', '.join(self.fp32_layers)} kept in fp32",
            self.fp32_code and f"the own code of {', '.join(self.fp32_code)} kept in fp32",
            self.fp32_outputs and "the network's outputs cast to fp32",
            self.master_weight and "master weights",
            self.master_grad and "master gradients",
            self.loss_scale and f"a loss scale of {self.loss_scale:.0f}",
            self.dtype and f"dtype {self.dtype}",
            self.level and f"level {self.level}",
        ]
        return " and ".join(str(part) for part in parts if part)


@dataclass
class ChangeReport:
    """What the script itself asked of AMP, and what the change made of it."""

    dtype: str = ""
    level: str = ""
    loss_scale: float = 0.0
    """The initial scale of the script's own scaler, or 0 if it has none."""
    networks: set[str] = field(default_factory=set)
    """The classes of the outermost layers that have parameters."""
    half_work: dict[str, int] = field(default_factory=dict)
    """The multiplications in the forward passes' half-precision products, by op."""
    all_work: int = 0
    edits: dict[str, str] = field(default_factory=dict)
    """The code that makes the same change in the script, by the place where it goes."""
    unsettable: str = ""
    """An argument that the change needs, and that the script has no way to give."""
    bypassed: str = ""
    """A layer's method, such as "Net.forward", whose own code the added auto_cast misses."""

    def add_edit(self, place: str, code: str, separator: str = "\n") -> None:
        if code not in (before := self.edits.get(place, "")):
            self.edits[place] = (before + separator + code).lstrip()

    def note_varying_lists(self, place: str, ops: tuple[str, ...]) -> None:
        """Replace the lists for a call that gets several, since none of them fits each time."""
        lines = self.edits.get(place, "").splitlines()
        self.edits[place] = "\n".join(line for line in lines if not line.startswith("custom_"))
        advice = f"Put {', '.join(ops)} on each black list, and on no white list."
        self.add_edit(place, f"# Its lists vary from call to call. {advice}")

    def half_share(self, *ops: str) -> float:
        """Return the share of all work that these ops, or any op, did in half precision."""
        work = sum(self.half_work.get(op, 0) for op in ops or self.half_work)
        return work / max(self.all_work, 1)


def joined(reports: list[ChangeReport]) -> ChangeReport:
    """Join the ranks' reports. Under a pipeline, each rank sees other layers."""
    whole = ChangeReport()
    for report in reports:
        whole.dtype, whole.level = whole.dtype or report.dtype, whole.level or report.level
        whole.loss_scale = whole.loss_scale or report.loss_scale
        whole.networks |= report.networks
        whole.all_work += report.all_work
        whole.unsettable = whole.unsettable or report.unsettable
        whole.bypassed = whole.bypassed or report.bypassed
        for place, code in report.edits.items():
            separator = BETWEEN_HELPERS if BETWEEN_HELPERS in code else "\n"
            for piece in code.split(separator):
                whole.add_edit(place, piece, separator)
        for op, work in report.half_work.items():
            whole.half_work[op] = whole.half_work.get(op, 0) + work
    return whole
