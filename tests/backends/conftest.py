import pytest

import rooflab


@pytest.fixture(params=["emulate", "inspect"])
def command(request):
    """Both commands, for an MI300X."""
    return lambda *args, **options: getattr(rooflab, request.param)(*args, gpu="mi300x", **options)


@pytest.fixture
def emulate():
    return lambda *args, **options: rooflab.emulate(*args, gpu="mi300x", **options)


@pytest.fixture
def inspect():
    return lambda *args, **options: rooflab.inspect(*args, gpu="mi300x", **options)


@pytest.fixture
def rules():
    """The rules of a report's findings of one severity."""

    def of(report, severity="error"):
        return {
            each["rule"] for launch in report.launches for each in launch["findings"] if each["severity"] == severity
        }

    return of
