"""Python that sets a case's engine up in a user's own script, around `model`."""

from collections.abc import Sequence

from epochbench.plan.case import Case

_FABRIC_PRECISION = {"bf16": "bf16-mixed", "fp16": "16-mixed"}


def fabric(case: Case, strategy: str, *, first: Sequence[str] = (), fp16: bool = True) -> str:
    """`strategy` is an expression. `fp16` is whether Fabric offers that precision under it."""
    by_hand = case.precision == "fp16" and not fp16
    precision = "32-true" if by_hand else _FABRIC_PRECISION.get(case.precision, "32-true")
    topology = case.topology
    return "\n".join(
        [
            "from lightning.fabric import Fabric",
            *first,
            *tf32(case),
            "",
            f'fabric = Fabric(accelerator="{case.device}", num_nodes={topology.nodes}, '
            f'devices={topology.per_node}, precision="{precision}",',
            f"                strategy={strategy})",
            "fabric.launch()",
            "model = fabric.setup_module(model)",
            "optimizer = fabric.setup_optimizers(make_optimizer(model.parameters()))",
            *["# Train under torch.autocast in float16, with a GradScaler."] * by_hand,
        ]
    )


def tf32(case: Case) -> list[str]:
    flags = "torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32"
    return ["", f"{flags} = {case.precision == 'tf32'}"] if case.device == "cuda" else []
