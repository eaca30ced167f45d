"""The peak memory of `epochbench trace` on a generated trace of 1 GB."""

import resource
import subprocess
import tempfile

from perf.common import BIN

EVENT = (
    '{{"ph":"X","cat":"kernel","name":"{}","pid":0,"tid":7,"ts":{}.125,"dur":7.5,'
    '"args":{{"device":0,"stream":7,"correlation":1,"grid":[128,1,1],"block":[256,1,1]}}}},\n'
)


def main() -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        size, events = file.write('{"traceEvents":[\n'), 0
        while size < 10**9:
            name = "ncclDevKernel_AllReduce" if events % 10 == 0 else "ampere_sgemm_128x64_nn"
            size += file.write(EVENT.format(name, 1_700_000_000_000_000 + 10 * events))
            events += 1
        print("{}]}", file=file, flush=True)
        subprocess.run([BIN / "epochbench", "trace", file.name], check=True)
    peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{events:,} kernels: peak memory {peak_kib * 1024 / 1e6:.0f} MB")
