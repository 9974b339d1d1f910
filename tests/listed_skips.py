"""A pytest plugin that fails the run if a test skips and .ci/allowed-skips.txt does not list it.

A skipped test looks like a pass, so a missing dependency could switch tests off unnoticed. A file
that skips while it is collected counts too, and so does an expected failure. CI turns the plugin on
with `-p listed_skips`.
"""

from fnmatch import fnmatchcase

import pytest

LIST = ".ci/allowed-skips.txt"


def pytest_configure(config):
    lines = (config.rootpath / LIST).read_text().splitlines()
    allowed = [line.split(" | ", 1) for line in lines if line and not line.startswith("#")]
    config.pluginmanager.register(SkipCheck(allowed))


def reason_for(report):
    if hasattr(report, "wasxfail"):
        return report.wasxfail
    _path, _line, message = report.longrepr
    return message.removeprefix("Skipped: ")


class SkipCheck:
    def __init__(self, allowed):
        self.allowed = allowed  # pairs of a pattern for test ids and a reason
        self.unlisted = []

    def check(self, report):
        if not report.skipped:
            return
        test, given = report.nodeid, reason_for(report)
        if not any(fnmatchcase(test, tests) and given == reason for tests, reason in self.allowed):
            self.unlisted.append(f"{test} | {given}")

    def pytest_collectreport(self, report):
        self.check(report)

    def pytest_runtest_logreport(self, report):
        self.check(report)

    def pytest_sessionfinish(self, session):
        if self.unlisted and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.unlisted:
            terminalreporter.section(f"FAILED: skips that {LIST} does not list", red=True)
            terminalreporter.line("\n".join(self.unlisted))
