"""From `tune` on a file, through its patch, to `verify` on a machine with no engine."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from moe_autotune.advice import shipping
from moe_autotune.bench.settling import withdraw
from moe_autotune.core.versions import installed_versions
from moe_autotune.export import serving_versions
from moe_autotune.export.provenance import PROVENANCE_NAME
from moe_autotune.readers.job import read_job
from tests.advice.machine import Machine, without_slow_parts
from tests.deploy_files import compose_file, manifest
from tests.support import run_cli

ARGUMENTS = ["qwen3-30b-a3b", "-tp", "2", "--api-key", "hush"]
TRITON_WINS = {"triton": 1.5, "triton+": 0.8, "flashinfer_cutlass": 1.3}


def tune(name):
    return (
        Machine(TRITON_WINS).tune(Path("tuned"), None, model=str(Path(name).absolute()), tune_max_num_tokens=1).advice
    )


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Its journal spares the later tunings their searches."""
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch, without_slow_parts():
        patch.chdir(folder)
        Path("compose.yaml").write_text(compose_file(ARGUMENTS))
        Path("pod.yaml").write_text(manifest(ARGUMENTS))
        tune("compose.yaml")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tuned, tmp_path / "copy"))


@pytest.fixture
def verify(monkeypatch):
    """The kinds of its failures, where neither an engine nor torch is installed."""
    ours = {name: version for name, version in installed_versions().items() if name.endswith("_kernels")}
    monkeypatch.setattr(serving_versions, "installed_versions", lambda: ours)

    def kinds(advice, *more):
        record = json.loads(run_cli(*shlex.split(advice.shipment.verify_command)[1:], *more, "--json").stdout)
        return {failure["kind"] for failure in record["failures"]}

    return kinds


def patched(advice):
    _, name, patch = shlex.split(advice.shipment.patch_command)
    subprocess.run(["git", "apply", "--unidiff-zero", patch], check=True)
    return Path(name)


@pytest.mark.parametrize("name", ["compose.yaml", "pod.yaml"])
def test_only_the_patched_file_passes(verify, name):
    advice = tune(name)
    assert advice.shipment.patch_command in str(advice)
    assert not any(b"hush" in path.read_bytes() for path in Path("tuned").rglob("*") if path.is_file())
    assert verify(advice) == {"unread"}
    file = patched(advice)
    assert verify(advice) == set()
    assert verify(advice, "--engine-version", "0.30.0") == {"stale"}

    file.write_text(
        file.read_text().replace(":/moe-autotune", ":/other").replace("Path: /moe-autotune", "Path: /other")
    )
    assert verify(advice) == {"unread"}


def test_the_folder_has_one_table_and_the_table_alone_will_do(verify):
    advice = tune("compose.yaml")
    table, record = sorted(Path(advice.export).iterdir())
    assert (table.name.startswith("E=128,N=384,"), record.name) == (True, PROVENANCE_NAME)

    Path("alone").mkdir()
    shutil.copy(table, "alone")
    file = patched(advice)
    file.write_text(file.read_text().replace(f"tuned/{Path(advice.export).name}", "alone"))
    assert verify(advice) == set()
    Path("alone", table.name).write_text("{}")
    assert verify(advice) == {"unread"}


def test_the_config_map_gives_the_table_its_name_back(verify):
    advice = tune("pod.yaml")
    text, file = Path(advice.shipment.config_map).read_text(), patched(advice)
    config_map = next(yaml.safe_load_all(text))
    (volume,) = yaml.safe_load(file.read_text())["spec"]["template"]["spec"]["volumes"]
    ((key, path),) = (item.values() for item in volume["configMap"]["items"])
    assert config_map["metadata"] == {"name": volume["configMap"]["name"], "namespace": "prod"}
    assert not set("=,") & set(key) and config_map["data"] == {key: Path(advice.export, path).read_text()}

    own = file.read_text()
    for whole, failures in [
        (text + own, set()),
        (text.replace('"num_warps"', '"warps"') + own, {"unread"}),
        (own.replace(config_map["metadata"]["name"], "moe-autotune-0123456789ab"), {"unread"}),
        (own.replace(path, "table.json"), {"unread"}),
    ]:
        file.write_text(whole)
        assert verify(advice) == failures


def test_beyond_a_config_maps_limit_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(shipping, "MAX_CONFIG_MAP_BYTES", 10)
    advice = tune("pod.yaml")
    assert (advice.shipment.patch, advice.shipment.config_map) == (None, None)
    assert "Copy the folder into the image" in str(advice) and "--moe-backend triton" in str(advice)


def test_withdrawn_advice_leaves_no_patch_and_fails_where_it_was_applied(verify):
    advice = tune("pod.yaml")
    job = read_job({"model": "pod.yaml"}, Path())
    patched(advice)
    withdraw(advice, job, Path("tuned"), "bench", "was slower")
    assert not Path(advice.shipment.patch).exists() and not Path(advice.shipment.config_map).exists()
    assert verify(advice) == {"withdrawn"}
