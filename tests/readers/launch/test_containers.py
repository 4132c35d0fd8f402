import json
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from moe_autotune.cli.main import cli
from moe_autotune.core.errors import InputError
from moe_autotune.readers.user_values import Origin, gather

DEPLOYMENT = """
apiVersion: v1
kind: ConfigMap
metadata: {name: site}
data:
  TP: "2"
  serve.sh: |
    exec vllm serve m -tp "$TP"
  vllm.yaml: "{model: m, tensor-parallel-size: 2}"
---
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: moe}
spec:
  template:
    spec:
      volumes: [{name: files, configMap: {name: site}}]
      initContainers: [{name: warm, command: [vllm, serve, other]}]
      containers:
      - {name: proxy, image: envoy, args: [--config, envoy.yaml]}
      - name: server
        image: registry.example/vllm-openai:v0.35.0
        envFrom: [{configMapRef: {name: site}}]
        volumeMounts: [{name: files, mountPath: /etc/site}]
        env:
        - {name: VLLM_A, value: "1"}
        - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}
        - {name: RANKS, valueFrom: {configMapKeyRef: {name: site, key: TP}}}
        %s
"""
LEADER_WORKER_SET = """
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: moe}
spec:
  leaderWorkerTemplate:
    size: 2
    leaderTemplate:
      spec:
        containers:
        - name: sglang
          image: lmsysorg/sglang
          command: [python3, -m, sglang.launch_server, --model-path, m, --tp, "16", --pp, $(LWS_GROUP_SIZE),
                    --node-rank, "0"]
    workerTemplate:
      spec:
        containers:
        - name: sglang
          command: [sh, -c]
          args:
          - >-
            python3 -m sglang.launch_server --model-path m --tp %d --pp $LWS_GROUP_SIZE
            --node-rank $(LWS_WORKER_INDEX) --dist-init-addr $(LWS_LEADER_ADDRESS):20000
"""
COMPOSE = """
x-common: &common
  image: vllm/vllm-openai:${TAG:-latest}
services:
  ui: {image: open-webui, command: npm start}
  base: {image: busybox, environment: [VLLM_A=1]}
  server:
    <<: *common
    extends: base
    volumes: ["./files:/files:ro", "cache:/root/.cache"]
    %s
"""


def read(folder, text, name="file.yaml", **more):
    (folder / "file.yaml").write_text(text)
    return gather({"model": name, **more}, Origin(folder))


def essentials(user):
    return user.get("engine"), user.get("model"), user.get("tensor_parallel_size"), user.variables


@pytest.mark.parametrize(
    "container",
    [
        "args: [--model, m, --tensor-parallel-size, 2]",
        "args: [m, -tp=$(RANKS)]",
        "command: [vllm, serve]\n        args: [m, -tp, $(TP)]",
        "command: [/bin/sh, -c]\n        args: ['vllm serve m -tp $TP --host $(hostname)', -dp, '8']",
        "command: [bash, -lc, 'N=$$(($TP * 1)); python3 -m vllm.entrypoints.openai.api_server --model m -tp ${N}']",
        "command: [bash, /etc/site/serve.sh]",
        "args: [--config, /etc/site/vllm.yaml]",
    ],
)
def test_a_deployment(tmp_path, container):
    user = read(tmp_path, DEPLOYMENT % container)
    assert essentials(user) == ("vllm", "m", 2, {"VLLM_A": "1"})
    assert "data_parallel_size" not in user.values


def test_the_list_that_kubectl_prints(tmp_path):
    items = list(filter(None, yaml.safe_load_all(DEPLOYMENT % "args: [m, -tp, $(TP)]")))
    (tmp_path / "all.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    assert essentials(gather({"model": "all.json"}, Origin(tmp_path))) == ("vllm", "m", 2, {"VLLM_A": "1"})


def test_a_leader_and_its_workers_are_one_server(tmp_path):
    user = read(tmp_path, LEADER_WORKER_SET % 16)
    assert (*essentials(user), user.get("pipeline_parallel_size")) == ("sglang", "m", 16, {}, 2)


def test_servers_that_differ_are_chosen_by_name(tmp_path):
    with pytest.raises(InputError, match=r"file.yaml#moe/leader/sglang, .*file.yaml#moe/worker/sglang"):
        read(tmp_path, LEADER_WORKER_SET % 8)
    assert read(tmp_path, LEADER_WORKER_SET % 8, "file.yaml#worker").get("tensor_parallel_size") == 8
    with pytest.raises(InputError, match="no server named 'decode'"):
        read(tmp_path, LEADER_WORKER_SET % 8, "file.yaml#decode")


@pytest.mark.parametrize(
    "service",
    [
        "command: >\n      --model ${MODEL} \\\n      -tp ${TP:-2} -cc '{\"mode\": 3}'",
        "command: [m, -tp, 2]",
        "entrypoint: [bash, -c]\n    env_file: files/more.env\n    command: ['vllm serve $MODEL -tp $$RANKS']",
        "entrypoint: ''\n    command: python3 -m vllm.entrypoints.openai.api_server --model m -tp 2",
        "command: --config /files/vllm.yaml",
    ],
)
def test_a_compose_file(tmp_path, service):
    (tmp_path / ".env").write_text("# Ours\nMODEL=m  # the small one\n")
    (tmp_path / "files").mkdir()
    (tmp_path / "files/more.env").write_text('export RANKS="2"')
    (tmp_path / "files/vllm.yaml").write_text("model: m\ntp: 2")
    assert essentials(read(tmp_path, COMPOSE % service)) == ("vllm", "m", 2, {"VLLM_A": "1"})


def test_a_mounted_model_is_looked_for_on_the_host(tmp_path):
    assert read(tmp_path, COMPOSE % "command: /files/moe").get("model") == str(tmp_path / "files/moe")


def test_an_unknown_image_needs_its_engine_named(tmp_path):
    text = COMPOSE % "image: ours/server\n    command: --model-path m --tp 2"
    with pytest.raises(InputError, match=r"'ours/server' gets flags.*--engine"):
        read(tmp_path, text)
    assert essentials(read(tmp_path, text, engine="sglang"))[:3] == ("sglang", "m", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DEPLOYMENT % "args: [m, -tp, $(GPUS)]", "as GPUS=VALUE"),
        (DEPLOYMENT % "args: m -tp 2", "args is .* must be a list"),
        (DEPLOYMENT % "args: [m, -cc, {mode: 3}]", "Put it in quotes"),
        (DEPLOYMENT % "args: [{{ .Values.model }}]", "helm template"),
        (DEPLOYMENT % "command: [sleep, infinity]", "no serve command"),
        (COMPOSE % "command: m -tp $GPUS", "as GPUS=VALUE"),
        (COMPOSE % "command: m 'open", "never closed"),
        ("services: {a: {extends: a}}", "calls itself"),
    ],
    ids=range(8),
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(InputError, match=f"file.yaml.*{message}"):
        read(tmp_path, text)


CONFIG = {"num_experts": 128, "num_experts_per_tok": 8, "hidden_size": 2048, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["-"], "vllm serve qwen3-30b-a3b -tp 2"),
        (["--config", "-"], "# A job\nmodel: qwen3-30b-a3b\ntp: 2"),
        (["-#server", "--model", "qwen3-30b-a3b"], DEPLOYMENT % "args: [/models/moe, -tp, $(TP)]"),
        (["TP=2", "-"], "services: {a: {image: vllm/vllm-openai, command: qwen3-30b-a3b -tp $TP}}"),
        (["-", "-tp", "2"], json.dumps(CONFIG)),
    ],
    ids=["line", "job", "manifest", "compose", "config"],
)
def test_standard_input(arguments, text):
    result = CliRunner().invoke(cli, ["plan", "--gpu", "H200", "--json", *arguments], input=text.encode("utf-16"))
    assert json.loads(result.stdout)["shard"]["intermediate_size"] == 384


def test_a_pipe_needs_no_dash():
    command = [sys.executable, "-m", "moe_autotune", "plan", "--gpu", "H200", "--json"]
    piped = subprocess.run(command, input=b"vllm serve qwen3-30b-a3b -tp 2", capture_output=True)
    assert json.loads(piped.stdout)["shard"]["tp_size"] == 2
    empty = subprocess.run(command, input=b"", capture_output=True)
    assert b"No model is given" in empty.stderr
