"""A strategy of your own. Run it with `pytest bench --strategy ddp,examples/my_strategy.py`."""

from lightning.fabric.strategies import DDPStrategy

from epochbench.engines.ddp import DDP


class SmallBuckets(DDP):
    def fabric_strategy(self) -> DDPStrategy:
        return DDPStrategy(bucket_cap_mb=1, gradient_as_bucket_view=True)


strategy = SmallBuckets
