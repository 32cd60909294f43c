import pytest


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes about a third of a small sweep's time, and tests/reporting checks it."""
    monkeypatch.setattr("fedjax_dp.reporting.figures.comparisons", lambda *_: {})
