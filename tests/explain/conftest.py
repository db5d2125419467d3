import pytest

import rooflab


@pytest.fixture(autouse=True)
def reproducers_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("rooflab.explain.reproducer.cache_folder", lambda: tmp_path)


@pytest.fixture
def emulate():
    return lambda *args, gpu="mi300x", **options: rooflab.emulate(*args, gpu=gpu, **options)


@pytest.fixture
def found():
    """A report's findings of one rule."""
    return lambda report, rule: [each for one in report.launches for each in one["findings"] if each["rule"] == rule]
