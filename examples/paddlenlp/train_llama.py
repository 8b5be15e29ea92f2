"""Trains a tiny Llama with PaddleNLP's AutoTrainer, or its Trainer. It knows nothing of ampcheck.

Its options are PaddleNLP's training arguments.
"""

import sys
from unittest import mock

import numpy as np
import paddle
from paddlenlp import transformers
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments, set_seed
from paddlenlp.trainer.auto_training_args import AutoTrainingArguments

VOCAB_SIZE, SEQUENCE, ROWS = 32, 16, 512


class Counting(paddle.io.Dataset):
    """Each row counts in threes."""

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        tokens = (7 * row + 3 * np.arange(SEQUENCE + 1)) % VOCAB_SIZE
        return {"input_ids": tokens[:-1], "labels": tokens[1:]}


kind = AutoTrainingArguments if "--enable_auto_parallel" in sys.argv else TrainingArguments
(arguments,) = PdArgumentParser(kind).parse_args_into_dataclasses()
paddle.seed(arguments.seed)
config = transformers.LlamaConfig(
    vocab_size=VOCAB_SIZE,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=SEQUENCE,
    seq_length=SEQUENCE,
    use_cache=False,
    tensor_parallel_degree=arguments.tensor_parallel_degree,
    tensor_parallel_output=False,
)
if arguments.enable_auto_parallel:
    # PaddleNLP's converter of checkpoints, unused here, imports a package that Paddle 3.3 moved.
    sys.modules["paddlenlp.trainer.utils.ckpt_converter"] = mock.Mock()
    from paddlenlp.trainer.auto_trainer import AutoTrainer

    trainer = AutoTrainer(
        model=transformers.LlamaForCausalLM3DAuto(config),
        criterion=transformers.LlamaPretrainingCriterion3DAuto(config),
        args=arguments,
        train_dataset=Counting(),
    )
else:
    set_seed(arguments.seed)
    trainer = Trainer(
        transformers.LlamaForCausalLM(config), args=arguments, train_dataset=Counting()
    )
trainer.train()
