"""LoRA with adapters of your own choice. For the usual ones, --lora needs no file.

epochbench fetch examples/lora.py
pytest bench --model examples/lora.py
"""

from dataclasses import replace
from functools import partial

from peft import LoraConfig, get_peft_model
from torch.optim import AdamW

from epochbench import Context, Workload, models


def workload(context: Context) -> Workload:
    base = models.load("hf:HuggingFaceTB/SmolLM2-135M", context)
    adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    return replace(
        base,
        model=lambda: get_peft_model(base.model(), adapters),
        optimizer=partial(AdamW, lr=5e-4),
    )
