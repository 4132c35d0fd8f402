"""The commands whose answers are recorded."""

from tests.support import B200

VLLM, SGLANG = "vllm serve", "python -m sglang.launch_server --model-path"

# Each is planned for both engines, whose flags for the layout differ.
_SERVERS = (
    ("H100", "mixtral-8x7b", "-tp 2", "--tp-size 2"),
    ("A100", "mixtral-8x22b", "-tp 2", "--tp-size 2"),
    ("L40S", "qwen3-30b-a3b-fp8", "", ""),
    ("RTX-5090", "qwen3-30b-a3b", "", ""),
    ("H100", "qwen3-235b-a22b-fp8", "-tp 8", "--tp-size 8"),
    ("H200", "qwen3-235b-a22b", "-tp 4 -ep", "--tp-size 4 --ep-size 4"),
    ("H100", "qwen3.5-35b-a3b", "-tp 2", "--tp-size 2"),
    ("B200", "qwen3.5-122b-a10b", "-tp 2 --kv-cache-dtype fp8", "--tp-size 2 --kv-cache-dtype fp8_e4m3"),
    ("H100", "deepseek-v3", "-tp 8", "--tp-size 8"),
    ("H100", "deepseek-v3", "-tp 4 -pp 3", "--tp-size 4 --pp-size 3"),
    ("H200", "deepseek-v3", "-dp 8 -ep", "--tp-size 8 --attn-dp-size 8 --ep-size 8"),
    ("H200", "deepseek-r1", "-dp 16 -ep --all2all-backend deepep_low_latency", "--tp-size 16 --moe-a2a-backend deepep"),
    ("B200", "deepseek-v3.2-nvfp4", "-tp 4", "--tp-size 4"),
    ("B200", "deepseek-v4-flash", "-tp 4", "--tp-size 4"),
    ("B300", "glm-5.2-fp8", "-tp 8 --max-num-batched-tokens 65536", "--tp-size 8 --chunked-prefill-size 65536"),
    ("H100", "gpt-oss-120b", "", ""),
    ("B200", "gpt-oss-20b", "", ""),
    ("GB200", "kimi-k2.5-nvfp4", "-tp 4", "--tp-size 4"),
    ("H100", "llama-4-scout", "-tp 4", "--tp-size 4"),
    ("H20", "minimax-m2.5", "-tp 4", "--tp-size 4"),
    ("H100", "nemotron-3-nano-30b-a3b", "", ""),
    ("RTX-PRO-6000", "gemma-4-26b-a4b", "", ""),
    ("H100", "qwen3-30b-a3b", "--enable-lora", "--enable-lora"),
    ("H100", "qwen3-30b-a3b", "--moe-backend marlin", "--moe-runner-backend marlin"),
    ("H100", "qwen3-30b-a3b", "-tp 3", "--tp-size 3"),
    ("H100", "qwen3-30b-a3b", "--context-length 8192", "--max-model-len 8192"),
    ("H100", "qwen3-30b-a3b", "--max-model-len 1000000", "--context-length 1000000"),
    ("H100", "qwen3-30b-a3b", "--ep-size 2 -tp 4", "--tp-size 2 --enable-expert-parallel"),
)
_CUTLASS = "--moe-backend flashinfer_cutlass"
_GLM = f"{VLLM} glm-5.2-nvfp4 -pcp 4 -ep --max-num-batched-tokens 32768"
_MIXTRAL = f"{VLLM} mixtral-8x7b -tp 2 --max-num-batched-tokens 32768 {_CUTLASS}"
_QWEN = f"{SGLANG} qwen3-30b-a3b --chunked-prefill-size 65536"

PLANS = (
    *(f"--gpu {gpu} {VLLM} {model} {flags}".strip() for gpu, model, flags, _ in _SERVERS),
    *(f"--gpu {gpu} {SGLANG} {model} {flags}".strip() for gpu, model, _, flags in _SERVERS),
    f"--gpu B200 {_GLM}",
    f"--gpu B200 {_GLM} {_CUTLASS}",
    f"--gpu B200 --memory-budget 4GiB {_GLM} {_CUTLASS}",
    f"--gpu B200 MOE_AUTOTUNE_WORKSPACE=auto {_GLM} {_CUTLASS}",
    f"--gpu B200 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True {_GLM} {_CUTLASS}",
    f"--gpu H100 {_MIXTRAL}",
    f"--gpu H100 MOE_AUTOTUNE_WORKSPACE=auto {_MIXTRAL}",
    f"--gpu H100 MOE_AUTOTUNE_WORKSPACE=256MiB {_MIXTRAL}",
    f"--gpu H100 MOE_AUTOTUNE_WORKSPACE=auto VLLM_PLUGINS=other {_MIXTRAL}",
    f"--gpu H100 MOE_AUTOTUNE_WORKSPACE=auto {_MIXTRAL} --enable-lora",
    f"--gpu H100 MOE_AUTOTUNE_CACHE=/tuned {_MIXTRAL}",
    f"--gpu H100 MOE_AUTOTUNE_KERNELS=/tuned MOE_AUTOTUNE_FLASHINFER=/tuned {VLLM} mixtral-8x7b -tp 2",
    f"--gpu H100 {_QWEN}",
    f"--gpu H100 MOE_AUTOTUNE_WORKSPACE=auto {_QWEN}",
    f"--gpu H100 MOE_AUTOTUNE_CACHE=/tuned {_QWEN}",
    f"--gpu B200 VLLM_USE_DEEP_GEMM=0 {VLLM} deepseek-v3 -dp 8 -ep",
    f"--gpu B200 {VLLM} deepseek-v3 -dp 8 -ep --enable-eplb --eplb-config.num_redundant_experts 32",
    f"""--gpu H200 {VLLM} deepseek-v3 -tp 8 --speculative-config '{{"method": "mtp", "num_speculative_tokens": 2}}'""",
    f"--gpu H100 {VLLM} qwen3-30b-a3b --no-enable-prefix-caching --disable-chunked-prefill --api-key secret",
    f"--gpu H100 {VLLM} qwen3-30b-a3b --tensor-paralel-size 2",
    "--gpu H100 docker run --gpus all -e HF_TOKEN vllm/vllm-openai:latest --model qwen3-30b-a3b",
    "--gpu H100 qwen3-30b-a3b --precision int4 --deterministic",
    "--config deepseek-v3-128k",
    "--config glm-5.2-pcp4",
)

_BF16, _FP8 = f"{VLLM} qwen3-30b-a3b -tp 2", f"{VLLM} deepseek-v3 -tp 16"

# The serve command, the arguments of `Machine`, and more settings.
TUNES = (
    (_BF16, {"speeds": {"triton": 1.5, "triton+": 0.8}}, {}),
    (_BF16, {"speeds": {"triton+": 0.9, "triton++": 0.6, "ours": 0.6}}, {}),
    (_BF16, {"speeds": {"flashinfer_trtllm+": 0.9}, "device": B200}, {}),
    (
        f"VLLM_PLUGINS=other {_BF16} --max-num-batched-tokens 2 --max-num-seqs 2",
        {"speeds": {"flashinfer_cutlass": 0.9, "flashinfer_cutlass+": 0.5}},
        {},
    ),
    (_BF16, {"speeds": {"triton": 0.1}, "wrong": ("flashinfer_cutedsl",)}, {}),
    (_FP8, {"speeds": {"marlin": 2.0}, "broken": {"humming": "no Humming"}}, {}),
    (f"{_FP8} --spec-method mtp --spec-tokens 1", {"speeds": {"deep_gemm": 0.5}}, {}),
    (f"{VLLM} qwen3.5-35b-a3b", {"speeds": {"deep_gemm": 0.5}, "device": B200}, {"precision": "fp8_block"}),
    (f"{VLLM} qwen3-30b-a3b", {"speeds": {"marlin": 0.7}, "device": B200}, {"precision": "int4"}),
    (f"{SGLANG} qwen3-30b-a3b --tp-size 2", {"speeds": {"triton+": 0.7}}, {}),
    (f"{SGLANG} deepseek-v3 --tp-size 8", {"speeds": {"deep_gemm": 0.5}, "device": B200}, {}),
    (f"{SGLANG} qwen3-30b-a3b --tp-size 2 --enable-deterministic-inference", {}, {}),
)
