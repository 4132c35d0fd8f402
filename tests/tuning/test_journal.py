import dataclasses
import multiprocessing
import resource
import signal

import pytest

from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError
from moe_autotune.core.versions import installed_versions
from moe_autotune.measure.trial import Trial
from moe_autotune.tuning.journal import Journal
from tests.support import CPU, TINY
from tests.tuning.scripted import Script

HERE = Environment(CPU, {"torch": "2.13.0"})


def trials(number):
    return (Trial(samples_us=(1.0 + number,) * 500),)  # longer than one buffered write


def write(folder, numbers):
    journal = Journal(folder, TINY, HERE)
    for number in numbers:
        journal.add({"n": number}, trials(number))
    return journal


def found(folder, numbers, environment=HERE):
    journal = Journal(folder, TINY, environment)
    return [number for number in numbers if journal.find({"n": number}) == trials(number)]


def test_eight_writers_lose_nothing(tmp_path):
    fork = multiprocessing.get_context("fork").Process
    writers = [fork(target=write, args=(tmp_path, range(index, 400, 8))) for index in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert found(tmp_path, range(400)) == list(range(400))


@pytest.mark.parametrize("damage", [b'{"version":1,"sco', b"\0" * 99, b"[]\n", b"\xff\xfe\n", b"[" * 99_999 + b"\n"])
def test_a_damaged_line_costs_only_itself(tmp_path, damage):
    path = write(tmp_path, [0]).path
    path.write_bytes(path.read_bytes() + damage)
    assert write(tmp_path, [1]).damaged_lines == 1
    assert found(tmp_path, [0, 1]) == [0, 1]


def test_a_journal_saved_by_an_editor_still_reads(tmp_path):
    path = write(tmp_path, [0, 1]).path
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert found(tmp_path, [0, 1]) == [0, 1]


def test_a_full_disk_loses_only_the_trial_in_flight(tmp_path):
    journal = write(tmp_path, [0])
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (journal.path.stat().st_size + 100, limits[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot write .*jsonl.*Free some space"):
            journal.add({"n": 1}, trials(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    write(tmp_path, [2])
    assert found(tmp_path, [0, 1, 2]) == [0, 2]


def test_another_environments_trials_are_not_reused_even_from_a_renamed_file(tmp_path):
    other = dataclasses.replace(HERE, versions={"torch": "2.14.0"})
    elsewhere = dataclasses.replace(HERE, device=dataclasses.replace(CPU, name="another processor"))
    path = write(tmp_path, [0]).path
    Journal(tmp_path, TINY, elsewhere).path.write_bytes(path.read_bytes())
    assert found(tmp_path, [0], other) == found(tmp_path, [0], elsewhere) == []


def test_a_trial_is_reused_whenever_its_own_backends_libraries_are_unchanged(tmp_path, monkeypatch):
    def tune_with(**changes):
        monkeypatch.setattr("tests.tuning.scripted.installed_versions", lambda: {**installed_versions(), **changes})
        script = Script()
        script.tune(tmp_path)
        return script.outcome.trials_run

    first = tune_with()
    assert first > 0
    assert tune_with(vllm="99.0", triton_kernels="edited") == 0
    assert len(list(tmp_path.glob("E*.json*"))) == 2
    assert tune_with(torch="99.0") == tune_with(cpu_kernels="edited") == first
    assert tune_with() == 0


@pytest.mark.parametrize(
    "edit", [("[100.0,", "[0,"), ("[100.0,100.0,100.0,100.0]", "[]"), ('"trials":[', '"trials":[{},')]
)
def test_edited_trials_are_measured_again(tmp_path, edit):
    expected = Script().tune(tmp_path)
    (path,) = tmp_path.glob("*.jsonl")
    path.write_text(path.read_text().replace(*edit))
    script = Script()
    assert script.tune(tmp_path) == expected
    assert script.outcome.trials_run > 0
