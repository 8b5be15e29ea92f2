"""PaddleNLP's own auto-parallel Llama, unchanged, through ampcheck's public API."""

import numpy as np

import ampcheck

VOCAB_SIZE, SEQUENCE, ROWS = 32, 16, 8


def make_config(layers=2, tp=1):
    # PaddleNLP is slow to import, and only the ranks need it.
    from paddlenlp.transformers import LlamaConfig

    return LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=SEQUENCE,
        seq_length=SEQUENCE,
        use_cache=False,
        tensor_parallel_degree=tp,
        tensor_parallel_output=False,
    )


def build(options):
    from paddlenlp.transformers import LlamaForCausalLM3DAuto

    return LlamaForCausalLM3DAuto(make_config(options.depth, options.tp))


def loss(logits, labels):
    from paddlenlp.transformers import LlamaPretrainingCriterion3DAuto

    return LlamaPretrainingCriterion3DAuto(make_config())(logits, labels)


def batch(rng):
    """Each row counts in threes from a random start, which a few steps can learn."""
    tokens = (rng.integers(VOCAB_SIZE, size=(ROWS, 1)) + 3 * np.arange(SEQUENCE + 1)) % VOCAB_SIZE
    return tokens[:, :-1], tokens[:, 1:]


model = ampcheck.Model(
    "paddlenlp", build, batch, loss, ampcheck.Plan(placed_by_model=True), learning_rate=0.003
)

test_amp = ampcheck.suite(
    model,
    [f"{layout}-{amp}" for layout in ("dp2", "tp2", "pp2") for amp in ("bf16-O2", "fp16-O1")],
)
