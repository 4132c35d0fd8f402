"""Writes the files that `engines.releases.read_facts` reads: for each release, what differs from the one before."""

import json

from packaging.version import Version

from moe_autotune.engines.releases import read_facts


def store(path, answers):
    """Add those releases' facts to the file, or replace them."""
    if not answers:
        return
    stored = json.loads(path.read_text()) if path.exists() else {}
    facts = {version: read_facts(path, version) for version in stored} | answers
    entries, previous = [], {}
    for version in sorted(facts, key=Version):
        entries.append(f'"{version}": {{{_difference(previous, facts[version])}}}')
        previous = facts[version]
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n")


def _difference(old, new):
    """One key a line, so that a diff shows what a release changed."""
    changed = [f"{json.dumps(key)}: {_text(new[key])}" for key in sorted(new) if key not in old or old[key] != new[key]]
    dropped = [json.dumps(key) for key in sorted(old.keys() - new.keys())]
    parts = ['"set": {\n ' + ",\n ".join(changed) + "\n}"] if changed else []
    parts += ['"drop": [\n ' + ",\n ".join(dropped) + "\n]"] if dropped else []
    return ", ".join(parts)


def _text(value):
    return json.dumps(value, separators=(",", ":"))
