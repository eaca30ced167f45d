import sys

import torch
from common import KIND, WORLD
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
ids = (torch.randint(64, (256, 1)) + torch.arange(16)) % 64
rows = [{"input_ids": row, "labels": row.where(torch.arange(16) >= 4, -100)} for row in ids]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows)


arguments = TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=8 // WORLD if "strong" in sys.argv else 8,
    gradient_accumulation_steps=2,
    learning_rate=3e-3,
    max_steps=100,
    eval_strategy="steps",
    eval_steps=8,
    save_steps=8,
    use_cpu=KIND == "cpu",
    fp16="fp16" in sys.argv,
    ignore_data_skip="no-place" in sys.argv,
    report_to=[],
)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2))
data = Stream() if "stream" in sys.argv else rows
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=rows[:32])
trainer.train(resume_from_checkpoint="resume" in sys.argv or None)
trainer.save_model()
