"""One process on one device: the baseline."""

from lightning.fabric.strategies import SingleDeviceStrategy

from epochbench.engines import setup_code
from epochbench.engines.strategy import Strategy


class Single(Strategy):
    def fabric_strategy(self) -> SingleDeviceStrategy:
        return SingleDeviceStrategy(self.device)

    def setup_code(self) -> str:
        return setup_code.fabric(self, '"auto"')


strategy = Single
