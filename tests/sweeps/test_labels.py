"""An unnamed layout's label is stored with the results, so it holds only the values that we read."""

import json

import pytest

from moe_autotune.sweeps.sweep_file import read_sweep


@pytest.mark.parametrize(
    ("layout", "label"),
    [
        ("-tp 2 -ep --max-model-len=4K", "tp 2 ep max-model-len=4K"),
        ({"tp": 2, "ep": True}, "tp 2 ep"),
        ("-tp 2 --anything hush hush --b=hush", "tp 2 anything <hidden> <hidden> b=<hidden>"),
        ("DB=hush VLLM_USE_DEEP_GEMM=0 -tp 2  # hush", "DB=<hidden> VLLM_USE_DEEP_GEMM=0 tp 2"),
        ("docker run -e DB=hush -v /hush:/a vllm/vllm-openai -tp 2", "vllm serve tp 2"),
        ({"env": ["VLLM_DB=hush", "VLLM_USE_DEEP_GEMM=0"]}, "env {'VLLM_DB': '<hidden>', 'VLLM_USE_DEEP_GEMM': '0'}"),
        ({"kv_transfer_config": {"a": "hush"}}, "kv_transfer_config <hidden>"),
        ({"kernel_config": {"moe_backend": "triton", "a": "hush"}}, "kernel_config {'moe_backend': 'triton'}"),
        ("--kernel-config.a hush --spec-model s3://me:hush@b", "kernel-config.a <hidden> spec-model <hidden>"),
        ({"tp": 5, "api_key": "hush"}, "tp 5 api_key <hidden>"),
    ],
)
def test_the_label(tmp_path, layout, label):
    (tmp_path / "sweep.yaml").write_text(json.dumps({"models": ["mixtral-8x7b"], "layouts": [layout]}))
    (deployed,) = read_sweep(str(tmp_path / "sweep.yaml")).deployed
    assert deployed.layout == label
