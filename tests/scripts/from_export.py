"""Trains a small Llama from a file of `epochbench export`, and does what its notes ask for.

Its arguments are the target, the file, a file with the notes, and a folder for output.
"""

import collections
import json
import os
import re
import sys
from pathlib import Path

import torch
from common import DEVICE, KIND, LAYOUT, WORLD, join
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM

target, config_path, notes_path, output = sys.argv[1:]
config, notes = Path(config_path).read_text(), Path(notes_path).read_text()
torch.manual_seed(0)
ids = (torch.randint(64, (256, 1)) + torch.arange(16)) % 64
dataset = [{"input_ids": row, "labels": row} for row in ids]
epochs = 100


def noted(pattern, default=None):
    match = re.search(pattern, notes)
    return json.loads(match[1]) if match else default


def make_model():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=64, num_hidden_layers=2, use_cache=False, **sizes)
    )


def make_optimizer(weights):
    return torch.optim.AdamW(weights, lr=3e-3)


def loss(model, batch):
    return model(**batch).loss


def loader(**options):
    return DataLoader(dataset, noted(r"batch_size=(\d+)"), drop_last=True, **options)


def with_trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(output, **json.loads(config), max_steps=100, report_to=[])
    Trainer(make_model(), arguments, train_dataset=dataset).train()


def with_accelerate():
    from accelerate import Accelerator
    from accelerate.commands import launch

    # As `accelerate launch` sets a rank's environment. Here the ranks have already been started.
    words = ["--config_file", config_path, "unused.py"]
    arguments, defaults, _ = launch._validate_launch_command(
        launch.launch_command_parser().parse_args(words)
    )
    if arguments.use_deepspeed:
        arguments.deepspeed_fields_from_accelerate_config = ",".join(defaults.deepspeed_config)
        os.environ.update(launch.prepare_deepspeed_cmd_env(arguments)[1])
    elif KIND == "cuda":
        os.environ.update(launch.prepare_multi_gpu_env(arguments))
    else:
        variables = launch.prepare_simple_launcher_cmd_env(arguments)[1]
        os.environ.update({k: v for k, v in variables.items() if k.startswith("ACCELERATE")})

    accelerator = Accelerator(gradient_accumulation_steps=noted(r"accumulation_steps=(\d+)", 1))
    clip_norm = noted(r"clip_grad_norm_ with (\d+(\.\d+)?)")
    model = make_model()
    model, optimizer, batches = accelerator.prepare(
        model, make_optimizer(model.parameters()), loader(shuffle=True)
    )
    for _ in range(epochs):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(loss(model, batch))
                if clip_norm and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), clip_norm)
                optimizer.step()
                optimizer.zero_grad()


def with_deepspeed():
    import deepspeed

    join()
    model = make_model()
    optimizer = make_optimizer(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config_path)
    sampler = DistributedSampler(dataset)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader(sampler=sampler):
            engine.backward(loss(engine, {name: batch[name].to(DEVICE) for name in batch}))
            engine.step()


def with_lightning():
    import lightning
    from lightning.pytorch.cli import instantiate_class
    from torch.distributed.fsdp import fully_shard

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def configure_model(self):
            if "call fully_shard" in notes:
                for module in (*self.model.model.layers, self.model):
                    fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, _):
            return loss(self.model, batch)

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    arguments = json.loads(config)
    if WORLD == 1:  # the baseline
        arguments = json.loads(config.replace('parallel_size": 2', 'parallel_size": 1')) | LAYOUT
    if "instantiate_class" in notes:
        arguments["strategy"] = instantiate_class((), arguments["strategy"])
    quiet = {"logger": False, "enable_checkpointing": False, "default_root_dir": output}
    lightning.Trainer(**arguments, **quiet, max_epochs=epochs).fit(Module(), loader(shuffle=True))


def with_fabric():
    code = config
    if WORLD == 1:  # the baseline
        code = code.replace("devices=2", "devices=1").replace("parallel_size=2", "parallel_size=1")
    exec(code, globals())


if "zero_optimization" in config:
    import deepspeed

    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)  # so that it compiles nothing
globals()[f"with_{target}"]()
