"""A workload with every kind of state, and strategies that each forget one kind."""

from support.user_files import write_strategy

STATEFUL = """
def network():
    layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Tanh(), nn.Linear(32, 4)
    return nn.Sequential(*layers)
"""

_LOADS = """
def load_checkpoint(self, folder):
    fresh = {name: value.clone() for name, value in self.objective.state_dict().items()}
    scaler = self.scaler.state_dict()
    loop_state = super().load_checkpoint(folder)
    %s
    return loop_state
"""
_PUTS_BACK = "for name, x in self.objective.named_%s(): x.data.copy_(fresh[name])"
FORGETFUL = {
    "weights": _PUTS_BACK % "parameters",
    "buffers": _PUTS_BACK % "buffers",
    "the optimizer's state": "self.optimizer.state.clear()",
    "the schedule": "del loop_state['schedule']",
    "the loss scaler": "self.scaler.load_state_dict(scaler)",
    "the random state": "del loop_state['random']",
    "the place in the data": "del loop_state['data']",
}


def forgetful(folder, part):
    return write_strategy(folder, "forgetful", _LOADS % FORGETFUL[part])
