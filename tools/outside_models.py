"""Third-party models, made small but otherwise unchanged, for tools/false_alarms.py."""

# Paddle's classes have no annotations here, and PaddleNLP has an environment of its own.
# mypy: disable-error-code="misc, import-not-found"

from collections.abc import Callable

import numpy as np
import paddle
from paddle import nn
from paddle.vision import models as vision
from paddle.vision.models.resnet import BasicBlock, BottleneckBlock

import ampcheck
from ampcheck.paddle_types import Array, Layer, Nested, PaddleObject, Tensor

CLASSES, VOCABULARY, WIDTH = 10, 32, 32
Batch = Callable[[np.random.Generator], tuple[Array, Array]]


def images(channels: int, side: int, rows: int = 16) -> Batch:
    fixed = np.random.default_rng(0)
    templates = fixed.normal(size=(CLASSES, channels, side, side))
    templates += fixed.normal(size=(CLASSES, channels, 1, 1))

    def batch(rng: np.random.Generator) -> tuple[Array, Array]:
        labels = rng.integers(CLASSES, size=rows)
        noise = rng.normal(size=(rows, channels, side, side))
        return (0.5 * (templates[labels] + noise)).astype("float32"), labels

    return batch


def tokens(rng: np.random.Generator) -> tuple[Array, Array]:
    inputs = rng.integers(1, VOCABULARY, size=(16, 12))
    return inputs, (7 * inputs + 3) % VOCABULARY


class NarrowResNet(vision.ResNet):
    def _make_layer(
        self,
        block: type[Layer],
        planes: int,
        blocks: int,
        *more: PaddleObject,
        **options: PaddleObject,
    ) -> Layer:
        return super()._make_layer(block, planes // 16, min(blocks, 2), *more, **options)


def resnet(block: type[Layer], depth: int) -> Layer:
    body = NarrowResNet(block, depth, num_classes=0)
    return nn.Sequential(body, nn.Flatten(), nn.Linear(32 * block.expansion, CLASSES))


def shallow(network: Layer, blocks: int, features: int) -> Layer:
    """The first blocks of a network's `features`, under a head."""
    body = network.features.children() if hasattr(network, "features") else ()
    kept = list(body or [network.conv1, *network.dwsl])[:blocks]
    return nn.Sequential(*kept, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(features, CLASSES))


class Translator(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.body = nn.Transformer(WIDTH, 4, 1, 1, 2 * WIDTH)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.embed(inputs)
        mask = self.body.generate_square_subsequent_mask(inputs.shape[1])
        return self.head(self.body(hidden, hidden, tgt_mask=mask))


class Switch(nn.Layer):
    """Top-1 routing with real dispatch, as in the Switch Transformer."""

    def __init__(self, experts: int = 4) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.mix = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, dropout=0.0)
        self.router = nn.Linear(WIDTH, experts)
        self.experts = nn.LayerList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(experts)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.mix(self.embed(inputs)).reshape([-1, WIDTH])
        gates = nn.functional.softmax(self.router(hidden).astype("float32"))
        output = hidden.astype("float32")
        for index, expert in enumerate(self.experts):
            rows = paddle.nonzero(gates.argmax(-1) == index).flatten()
            if rows.shape[0]:
                own = expert(paddle.gather(hidden, rows)).astype("float32")
                gate = paddle.gather(gates, rows)[:, index : index + 1]
                output = paddle.index_add(output, rows, 0, own * gate)
        return self.head(output).reshape([*inputs.shape, VOCABULARY])


def encoder() -> Layer:
    body = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH), 2)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), body, nn.Linear(WIDTH, VOCABULARY))


def language_model(family: str, head: str) -> Layer:
    from paddlenlp import transformers  # slow to import, and in an environment of its own

    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCABULARY, hidden_size=WIDTH, intermediate_size=2 * WIDTH,
        num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4,
        max_position_embeddings=16, seq_length=16, use_cache=False,
    )  # fmt: skip
    return getattr(transformers, family + head)(config)


def low_rank() -> Layer:
    from paddlenlp.peft import LoRAConfig, LoRAModel

    config = LoRAConfig(target_modules=[".*[qv]_proj.*"], r=4, dtype="float32")
    network = LoRAModel(language_model("Llama", "ForCausalLM"), config)
    network.mark_only_lora_as_trainable()
    return network


def loss(output: Nested, labels: Nested) -> Tensor:
    logits = output[0] if isinstance(output, tuple) else output
    return nn.functional.cross_entropy(logits, labels)


def _model(name: str, build: Callable[[], Layer], batch: Batch, rate: float) -> ampcheck.Model:
    return ampcheck.Model(name, lambda _: build(), batch, loss, learning_rate=rate, supports=())


_RGB = images(3, 32)
lenet = _model("lenet", vision.LeNet, images(1, 28), 1e-3)
resnet18 = _model("resnet18", lambda: resnet(BasicBlock, 18), _RGB, 3e-3)
resnet50 = _model("resnet50", lambda: resnet(BottleneckBlock, 50), _RGB, 3e-3)
mobilenet1 = _model("mobilenet1", lambda: shallow(vision.MobileNetV1(0.25), 6, 64), _RGB, 3e-3)
mobilenet2 = _model("mobilenet2", lambda: shallow(vision.MobileNetV2(0.25), 6, 8), _RGB, 3e-3)
transformer = _model("transformer", Translator, tokens, 1e-2)
transformerencoder = _model("transformerencoder", encoder, tokens, 3e-4)
switch = _model("switch", Switch, tokens, 1e-2)
bert = _model("bert", lambda: language_model("Bert", "ForMaskedLM"), tokens, 3e-3)
gpt2 = _model("gpt2", lambda: language_model("GPT", "ForCausalLM"), tokens, 3e-3)
qwen2 = _model("qwen2", lambda: language_model("Qwen2", "ForCausalLM"), tokens, 3e-3)
lora = _model("lora", low_rank, tokens, 1e-2)
