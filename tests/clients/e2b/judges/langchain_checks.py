"""LangChain's standard tests of a sandbox, through its adapter for E2B."""

import pytest
from e2b import Sandbox
from langchain_e2b import E2BSandbox
from langchain_tests import integration_tests


class TestE2B(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox.create(timeout=3600) as sandbox:
            yield E2BSandbox(sandbox=sandbox)
