"""The check before a timed run, in steps of the case that it checks."""

from perf.common import bench, scratch, show

MODELS, STRATEGIES = "mnist_rnn,siamese_resnet,bert_qa", "ddp,fsdp,deepspeed_zero3"


def main() -> None:
    with scratch() as folder:
        _, run = bench(folder, f"--model={MODELS}", f"--strategy={STRATEGIES}", "--topology=1x2")
    for model in MODELS.split(","):
        checked = [r for r in run.records if r.model == model and r.strategy != "single"]
        show(f"{model}, the check", [r.check_seconds or 0 for r in checked], " s")
        steps = [((r.check_seconds or 0) - 1) / (r.step_seconds or 1) for r in checked]
        show(f"{model}, beyond one second", steps, " steps")
