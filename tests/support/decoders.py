"""Model files with a tiny transformers decoder, and strategy files that change a layout."""

import textwrap

import pytest

from support.rig import losses

DECODER = """
import torch, transformers
from torch import nn
from torch.nn.functional import cross_entropy
from epochbench import Workload
from epochbench.engines.building.meta import OnMeta

SHAPE = dict(vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2,
             num_attention_heads=4, num_key_value_heads=2, head_dim=8, initializer_range=0.1,
             pad_token_id=0, bos_token_id=1, eos_token_id=2, tie_word_embeddings=True)

def decoder():
    config = transformers.AutoConfig.for_model({kind!r}, **SHAPE | {config!r})
    return transformers.AutoModelForCausalLM.from_config(config)

network = OnMeta(decoder)

def dataset():
    return [(row + torch.arange(5 + 7 * row % 19) * (1 + row % 3)) % 61 + 3 for row in range(32)]

def left_padded(rows):
    '''Each batch is as long as its longest row.'''
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    labels = ids.where((ids > 0) & (ids.roll(1, 1) > 0), -100)
    return dict(input_ids=ids, attention_mask=(ids > 0).long(), labels=labels)

def right_padded(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return dict(input_ids=ids, labels=ids.where(ids > 0, -100))

def packed(rows):
    '''Only the positions tell where a document begins.'''
    ids, positions = torch.cat(rows)[None], torch.cat([torch.arange(len(r)) for r in rows])[None]
    return dict(input_ids=ids, position_ids=positions, labels=ids.where(positions > 0, -100))

def tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()

def loss(model, batch):
    return model(**batch, use_cache=False).loss

def evaluate(model, batch):
    return dict(loss=(loss(model, batch), tokens(batch)))

{extra}

workload = Workload(**dict(
    dict(model=network, dataset=dataset, collate={batches}, loss=loss, tokens=tokens, batch_size=8,
         epochs=1, clip_norm=0.5, eval_dataset=lambda: dataset()[:11], evaluate=evaluate,
         optimizer=lambda weights: torch.optim.AdamW(weights, lr=3e-3)),
    {fields}
))
"""

# The model's loss and the workload's own both need the logits.
READS_LOGITS = """
def loss(model, batch):
    output = model(**batch)
    return output.loss + 0.01 * output.logits.logsumexp(-1).square().mean()
"""
OWN_LOSS = """
def loss(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch.get("attention_mask")).logits
    return cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
"""
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}  # of GPT-2


def write_decoder(folder, kind="llama", batches="left_padded", extra="", fields="", **config):
    path = folder / f"{kind}.py"
    code = DECODER.format(kind=kind, batches=batches, extra=extra, fields=fields, config=config)
    path.write_text(code)
    return str(path)


def write_mistake(folder, code):
    path = folder / "mistake.py"
    path.write_text(f"import torch\n{textwrap.dedent(code)}")
    return str(path)


def assert_trains_as_one_process(rig, model, strategy, topology="1x2", **settings):
    alone = rig.train(model, "single", **settings)
    split = rig.train(model, strategy, topology, **settings)
    assert split.verification.verdict == "verified", split.verification.reason
    assert "replay" in split.verification.checks
    assert split.verification.difference < 1e-4
    assert losses(split) == pytest.approx(losses(alone), abs=1e-4)
    assert split.evaluation == pytest.approx(alone.evaluation, rel=1e-4)
    assert split.epochs[0].tokens == alone.epochs[0].tokens
    return split
