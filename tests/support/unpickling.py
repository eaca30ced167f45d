"""Makes a process fail if epochbench, or an engine that it calls, unpickles anything."""

import pickle
import sys

# Others may: a data loader reads its own workers' pipes, and the compiler its own cache.
GUARDED = "epochbench", "torch.distributed", "lightning", "deepspeed", "horovod"
OF_CHECKPOINTS = "torch.distributed.checkpoint.filesystem"  # it reads a file that the case wrote


def forbid():
    pickle.load = guarded(pickle.load)
    pickle.loads = guarded(pickle.loads)

    from torch.distributed import distributed_c10d

    distributed_c10d._unpickler = guarded(distributed_c10d._unpickler)  # of every object collective


def guarded(unpickle):
    def call(*arguments, **options):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_signed = sys._getframe(2).f_code.co_name == "decode_signed"
        is_allowed = is_signed or caller == OF_CHECKPOINTS or not caller.startswith(GUARDED)
        assert is_allowed, f"{caller} unpickled something"
        return unpickle(*arguments, **options)

    return call
