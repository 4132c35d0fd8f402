"""Whatever the reader takes as known of a script is what real bash gives the server."""

import os
import re
import shutil
import subprocess

import pytest

from moe_autotune.core.errors import InputError
from moe_autotune.readers.launch.marks import PLAIN_MARK
from moe_autotune.readers.launch.search import Search
from tests.readers.launch.generated_scripts import FILES, Writer

SEEDS = range(*map(int, os.environ.get("SCRIPT_SEEDS", "0 400").split()))
RECORDER = '#!/bin/sh\nprintf "%s\\0" "${VLLM_X-unset}" vllm "$@" > "$RECORD"\n'
RUNNER = 'for each in */; do (cd "$each" && RECORD=$PWD/record bash serve.sh </dev/null >/dev/null 2>&1); done; true'


def as_read(folder, script):
    """Each server that it may start, as the recorder would write it."""
    search = Search(folder, {}, None)
    try:
        search.read_script(script, "serve.sh")
    except InputError:
        return []
    has_lost_track = any(re.search(r"line \d|^source", each) for each in search.findings.unread)
    otherwise = "$(...)" if has_lost_track else "unset"
    commands = search.findings.commands
    return ["\0".join([each.launch.variables.get("VLLM_X", otherwise), *each.words, ""]) for each in commands]


def allows(read, record):
    """An open value stands for any text, and for no word at all."""
    known = re.split(f"(?:[\0 ]?(?:{PLAIN_MARK.pattern}))+", read)[::3]
    return re.fullmatch(".*".join(map(re.escape, known)), record, re.DOTALL)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_generated_script_is_read_as_bash_runs_it_or_is_left_open(tmp_path):
    scripts, reads = {seed: Writer(seed).script() for seed in SEEDS}, {}
    for seed, script in scripts.items():
        (tmp_path / f"{seed}/sub").mkdir(parents=True)
        for name, text in {**FILES, "serve.sh": script}.items():
            (tmp_path / str(seed) / name).write_text(text)
        reads[seed] = as_read(tmp_path / str(seed), script)
    (tmp_path / "vllm").write_text(RECORDER)
    (tmp_path / "vllm").chmod(0o755)
    subprocess.run(["bash", "-c", RUNNER], cwd=tmp_path, env={"PATH": f"{tmp_path}:{os.defpath}"}, check=True)

    records = {seed: path.read_text() for seed in SEEDS if (path := tmp_path / f"{seed}/record").exists()}
    misread = [seed for seed in records if reads[seed] and not any(allows(each, records[seed]) for each in reads[seed])]
    assert not misread, "\n".join(f"{scripts[seed]}{reads[seed]}\n{records[seed]!r}\n" for seed in misread[:6])
    assert sum(reads[seed] == [records[seed]] for seed in records) > len(SEEDS) / 3
