"""Trains a tiny Llama with PaddleFormers' Trainer. It knows nothing of ampcheck.

Its options are PaddleFormers' training arguments.
"""

import numpy as np
import paddle
from paddleformers import transformers
from paddleformers.trainer import PdArgumentParser, Trainer, TrainingArguments, set_seed

VOCAB_SIZE, SEQUENCE, ROWS = 32, 16, 512


class Counting(paddle.io.Dataset):
    """Each row counts in threes."""

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        tokens = (7 * row + 3 * np.arange(SEQUENCE + 1)) % VOCAB_SIZE
        return {"input_ids": tokens[:-1], "labels": tokens[1:]}


(arguments,) = PdArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(arguments.seed)
config = transformers.LlamaConfig(
    vocab_size=VOCAB_SIZE,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    max_position_embeddings=SEQUENCE,
    use_cache=False,
    tensor_model_parallel_size=max(arguments.tensor_model_parallel_size, 1),
    pipeline_model_parallel_size=max(arguments.pipeline_model_parallel_size, 1),
)
has_stages = arguments.pipeline_model_parallel_size > 1
llama = transformers.LlamaForCausalLMPipe if has_stages else transformers.LlamaForCausalLM
Trainer(llama(config), args=arguments, train_dataset=Counting()).train()
