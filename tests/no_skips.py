"""With `-p tests.no_skips`, as in CI, a test or a module that skips fails instead."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"No test may skip here. {report.longrepr[2]}"
    return report


pytest_make_collect_report = pytest_runtest_makereport
