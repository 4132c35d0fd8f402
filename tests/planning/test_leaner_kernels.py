import moe_autotune

COMMAND = "vllm serve deepseek-ai/DeepSeek-V3 -dp 8 -ep"


def plan(command):
    return moe_autotune.plan(command, gpu="H200", engine_version="0.36.0").to_dict()


def test_a_kernel_with_less_workspace_is_offered_beside_the_plugin_with_its_price():
    before = plan(COMMAND)
    remedies = {remedy["change"]: remedy["effect"] for remedy in before["remedies"]}
    assert "MOE_AUTOTUNE_WORKSPACE=auto" in remedies
    (change,) = (each for each in remedies if each.startswith("--moe-backend"))
    assert "may be slower than flashinfer_cutlass" in remedies[change]
    after = plan(f"{COMMAND} {change}")
    assert after["verdict"] == "fits"
    assert after["memory"]["workspace_bytes"] < before["memory"]["workspace_bytes"]
