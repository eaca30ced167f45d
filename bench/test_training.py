"""Trains every model under every strategy, and holds each case to its loss, time and speedup."""

from epochbench.plugin import record


def test_train(benchmark, environment, profiler, baseline, expected):
    result = environment.train(profiler)

    # A case that fails one of these is wrong, and gets no time.
    assert result.final_loss in expected.progress(result)
    assert result.final_loss in expected.agreement(result, baseline)
    assert result.seconds_outside_steps in expected.clock(result)

    record(benchmark, result, baseline)

    # A case that fails one of these keeps its time, and is saved as failed.
    assert result.epoch_seconds in expected.epoch_seconds(result)
    assert result.speedup_over(baseline) in expected.speedup(result, baseline)
    assert result.final_loss in expected.final_loss(result)
    assert not result.profile.error, result.profile.error
