import json
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from moe_autotune.cli.main import cli
from moe_autotune.core.errors import InputError
from moe_autotune.planning.plan import make_plan
from moe_autotune.readers.job import read_job
from moe_autotune.readers.launch.compose_text import split_command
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
          image: lmsysorg/sglang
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
        "args: [--model, m, --tensor-parallel-size, '2']",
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
        "command: >\n      --model ${MODEL}\n      -tp ${TP:-2} -cc '{\"mode\": 3}'",
        "command: [m, -tp, '2']",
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
        (DEPLOYMENT % "args: [m, -tp, 2]", "only text where 2 stands"),
        (DEPLOYMENT % "args: [m, --tensor-parallel-size 2]", "as one word"),
        (DEPLOYMENT % "args: [m, -tp, '${TP}']", r"write \$\(TP\)"),
        (DEPLOYMENT % "args: [vllm, serve, m]", "starts the server by itself"),
        (COMPOSE % "command: >\n      m \\\n      -tp 2", "Remove the backslash"),
        (COMPOSE % "command: !reset []", "docker compose config"),
        (COMPOSE % "command: m -tp ${TP%x}", "Compose takes only"),
    ],
    ids=range(15),
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(InputError, match=f"file.yaml.*{message}"):
        read(tmp_path, text)


def pod(*others, **container):
    spec = {"containers": [{"name": "server", "image": "vllm/vllm-openai", **container}]}
    workload = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "chat", "namespace": "prod"}, "spec": spec}
    return yaml.safe_dump_all([*others, workload])


def store(kind, namespace, **data):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "sizes", "namespace": namespace}, "data": data}


def test_a_config_map_counts_only_in_its_own_namespace(tmp_path):
    stores = store("ConfigMap", "prod", TP="4", chat="{{ if .System }}x{{ end }}"), store("ConfigMap", "dev", TP="8")
    container = {"envFrom": [{"configMapRef": {"name": "sizes"}}], "args": ["m", "-tp", "$(TP)"]}
    assert read(tmp_path, pod(*stores, **container)).get("tensor_parallel_size") == 4
    with pytest.raises(InputError, match="TP=VALUE"):
        read(tmp_path, pod(stores[1], **container))


def test_a_secret_leaves_open_what_it_may_set(tmp_path):
    container = {"envFrom": [{"secretRef": {"name": "sizes"}}], "command": ["sh", "-c", "vllm serve m -tp ${TP:-8}"]}
    assert read(tmp_path, pod(store("Secret", "prod", KEY="eA=="), **container)).get("tensor_parallel_size") == 8
    for stores in ([store("Secret", "prod", TP="NA==")], []):
        with pytest.raises(InputError, match="TP=VALUE"):
            read(tmp_path, pod(*stores, **container))


def test_variables_pass_through_compose_only_if_it_has_them(tmp_path):
    (tmp_path / ".env").write_text("VLLM_B: 'two'\n")
    (tmp_path / "more.env").write_text("VLLM_C=3")
    text = COMPOSE % "command: m\n    env_file: more.env\n    environment: [VLLM_B, VLLM_C, VLLM_USE_DEEP_GEMM]"
    assert read(tmp_path, text).variables == {"VLLM_A": "1", "VLLM_B": "two"}


def test_an_override_file_counts_if_it_changes_the_server(tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE % "command: m")
    (tmp_path / "compose.override.yaml").write_text("services: {server: {ports: ['80:80']}, ui: {command: x}}")
    assert gather({"model": "compose.yaml"}, Origin(tmp_path)).get("model") == "m"
    (tmp_path / "compose.override.yaml").write_text("services: {server: {command: other}}")
    with pytest.raises(InputError, match=r"merges compose\.override\.yaml.*docker compose config"):
        gather({"model": "compose.yaml"}, Origin(tmp_path))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("m \\ -tp 'c\\d' e\\ f ''", ["m", " -tp", "c\\d", "e f", ""]),
        ('m # c {"a":1} "a\\"b\\n" > log', ["m", "#", "c", "{a:1}", 'a"b\n']),
        ("m -tp 2 && other", ["m", "-tp", "2"]),
    ],
)
def test_a_command_is_split_as_docker_compose_config_shows_it(text, words):
    assert split_command(text) == words


MODEL = "qwen3-30b-a3b"
TWO = {"resources": {"limits": {"nvidia.com/gpu": 2}}}
RESERVED = "command: " + MODEL + " -tp 4\n    deploy: {resources: {reservations: {devices: [%s]}}}"


@pytest.mark.parametrize(
    ("text", "is_short"),
    [
        (pod(args=[MODEL, "-tp", "2"], **TWO), False),
        (pod(args=[MODEL, "-tp", "4"], **TWO), True),
        (pod(args=[MODEL, "-tp", "2", "-dp", "2"], **TWO), True),
        (pod(args=[MODEL, "-tp", "2", "-dp", "4", "--data-parallel-size-local", "1"], **TWO), False),
        (pod(args=[MODEL, "-tp", "2", "-dp", "4", "-dpl", "2"], **TWO), True),
        (pod(args=[MODEL, "-tp", "2", "-dp", "4", "--data-parallel-rank", "$(RANK)"], **TWO), False),
        (pod(args=[MODEL, "-tp", "4", "--nnodes", "2"], **TWO), False),
        (pod(args=[MODEL, "-tp", "8", "--nnodes=2"], **TWO), True),
        (pod(args=[MODEL, "-tp", "8", "--nnodes", "$(NODES)"], **TWO), False),
        (pod(args=[MODEL, "-tp", "4", "--distributed-executor-backend", "ray"], **TWO), False),
        (pod(args=[MODEL, "-tp", "4"], securityContext={"privileged": True}, **TWO), False),
        (pod(command=["sglang", "serve", "--model-path", MODEL, "--tp", "4"], **TWO), True),
        (pod(command=["sglang", "serve", "--model-path", MODEL, "--tp", "4", "--nnodes", "2"], **TWO), False),
        (pod(command=["sglang", "serve", "--model-path", MODEL, "--tp", "4", "--nnodes", "$(N)"], **TWO), False),
        (COMPOSE % (RESERVED % "{count: 2}"), True),
        (COMPOSE % (RESERVED % "{count: all}"), False),
        (COMPOSE % (RESERVED % "{device_ids: ['0', '3']}"), True),
        (f"CUDA_VISIBLE_DEVICES=0,1 vllm serve {MODEL} -tp 4", True),
        (f"CUDA_VISIBLE_DEVICES=$GPUS vllm serve {MODEL} -tp 4", False),
        (f"CUDA_VISIBLE_DEVICES=0 docker run --gpus all vllm/vllm-openai {MODEL} -tp 4", False),
        (f"docker run --rm --gpus 2 vllm/vllm-openai {MODEL} -tp 4", True),
        (f"""docker run --gpus '"device=0,1"' vllm/vllm-openai {MODEL} -tp 4""", True),
        (f"""docker run --gpus '"device=0,1,2,3"' vllm/vllm-openai {MODEL} -tp 4""", False),
    ],
    ids=range(23),
)
def test_a_node_needs_a_gpu_for_each_of_its_ranks(tmp_path, text, is_short):
    (tmp_path / "file").write_text(text)
    job = read_job({"model": "file", "gpu": "H200"}, tmp_path)
    assert any("on one node" in each for each in make_plan(job, job.gpu).refusals) is is_short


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
