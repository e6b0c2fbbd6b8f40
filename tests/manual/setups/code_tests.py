"""The page's examples need the sandbox. With REQUIRE_SANDBOX set, a machine without one fails the test."""

import pytest

from tests.rewards.test_code_tests import FAULT


def prepare(request):
    if FAULT:
        pytest.skip(FAULT)
