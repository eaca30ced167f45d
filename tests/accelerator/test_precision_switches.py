"""A case on CPUs computes in its own precision. tests/gpu has the same for CUDA."""

import pytest
from support.project import prose
from support.user_files import write_model
from support.written import save

from epochbench.errors import CaseFailure

IN_FP32 = """
def hook(step):
    mkldnn = torch.backends.mkldnn
    assert {mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision} <= {"none", "ieee"}
    assert not torch.is_autocast_enabled("cpu")
"""


@pytest.mark.parametrize(
    "switch",
    [
        'torch.set_float32_matmul_precision("medium")',
        'torch.backends.fp32_precision = "bf16"',
        'torch.set_autocast_enabled("cpu", True)',
        'def dataset(build=dataset): torch.set_float32_matmul_precision("medium"); return build()',
    ],
)
def test_the_cases_precision_wins_over_a_files(rig, tmp_path, switch):
    listed = "\ndef dataset(build=dataset): return list(build())"  # so that each rank builds it
    result = rig.train(write_model(tmp_path, "net", IN_FP32 + switch + listed), epochs=1)
    assert result.verification.verdict == "verified"
    (remark,) = result.remarks
    assert "That was undone, and the case ran in fp32" in remark


def test_a_file_that_sets_it_at_every_step_gets_no_time(rig, tmp_path):
    model = write_model(tmp_path, "net", 'def hook(step): torch.backends.fp32_precision = "bf16"')
    with pytest.raises(CaseFailure, match="wrong: torch's precision was changed during training"):
        rig.train(model, epochs=1)


@pytest.mark.usefixtures("in_empty_folder")
def test_weights_of_another_type_get_a_remark_which_the_report_repeats(rig, tmp_path):
    model = write_model(
        tmp_path, "net", "torch.set_default_dtype(torch.float64); inputs = inputs.double()"
    )
    save("run", *(rig.train(model, strategy, epochs=1) for strategy in ("single", "ddp")))
    assert "single at 1x1, ddp at 1x2: it trains weights in float64" in prose("report")
