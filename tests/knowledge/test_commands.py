"""The guides' commands are real, and the playbook's example goes as it says."""

import re
import shlex

import pytest

from rooflab.checks.rules import RULES
from rooflab.cli.main import build_parser

GUIDES = ("cdna3", "rdna4", "workloads", "playbook", "porting")


def commands(page):
    lines = [line for block in page.blocks("bash") for line in block.splitlines()]
    return [shlex.split(line)[1:] for line in lines if line.startswith("rooflab ")]


def test_every_command_parses(guide):
    for words in (words for name in GUIDES for words in commands(guide(name))):
        assert build_parser(words[0]).parse_args(words).command == words[0]


def test_the_playbook_knows_every_finding(guide):
    named = [rule for row in guide("playbook").table("Finding") for rule in re.findall("`(.*?)`", row["Finding"])]
    assert sorted(named) == sorted(RULES)


def test_the_softmax_example_stands_where_the_guide_says(guide, cli):
    (words,) = commands(guide("workloads"))
    data = cli(*words, "--json").data
    assert data["peak"]["bound"] == "memory"
    assert [data[roof]["pct_roof"] for roof in ("peak", "achievable")] == pytest.approx([50, 67], abs=5)


def test_the_playbooks_kernel_fails_then_passes(guide, cli, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    (source,) = guide("playbook").blocks("python")
    inspect = next(words for words in commands(guide("playbook")) if words[0] == "inspect")

    (tmp_path / "kernel.py").write_text(source, encoding="utf-8")
    before = cli(*inspect, "--json")
    assert before.status == 1
    assert "too-many-threads" in [finding["rule"] for finding in before.data["launches"][0]["findings"]]

    (tmp_path / "kernel.py").write_text(source.replace("num_warps=32", "num_warps=8"), encoding="utf-8")
    assert cli(*inspect).status == 0
    assert cli("verify", "kernel.py").status == 0
