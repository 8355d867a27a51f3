"""Secrets, and the rules that name them. The headers themselves are tested with the gateway."""

import uuid

import pytest
from e2b import Sandbox, Secret

VALUE = "sk-0123456789"


@pytest.fixture
def name():
    name = f"s-{uuid.uuid4().hex[:8]}"
    yield name
    Secret.destroy(name)


def rules(value, header="Authorization"):
    return {"rules": {"api.test": [{"transform": {"headers": {header: value}}}]}}


def test_a_secret_has_versions_and_survives_a_restart(name, restart_daemon):
    created = Secret.create(name.upper(), VALUE, {"team": "a"})
    assert (created.name, created.version) == (name, 1)
    with pytest.raises(Exception, match="update it"):
        Secret.create(name, VALUE)
    with pytest.raises(Exception, match="fewer than 8 bytes"):
        Secret.update(name, "short")
    Secret.update(created.secret_id, VALUE + "2")
    restart_daemon()
    info = Secret.get_info(name)
    assert (info.version, info.metadata, info.created_at) == (2, {"team": "a"}, created.created_at)
    assert Secret.destroy(name) and not Secret.exists(name)


def test_secrets_are_listed_in_pages():
    names, listed = {Secret.create(f"page-{it}", VALUE).name for it in range(3)}, []
    pages = Secret.list(limit=2)
    while pages.has_next:
        listed += [it.name for it in pages.next_items()]
    assert sorted(it for it in listed if it in names) == sorted(names)
    assert all(Secret.destroy(it) for it in names)


def test_rules_are_checked_and_shown_without_values(name):
    Secret.create(name, VALUE)
    network = rules(f"Bearer {Secret.fill(name)}")
    with Sandbox.create(network=network) as sandbox:
        assert sandbox.get_info().network["rules"] == network["rules"]
        for bad, cause in [
            (rules(Secret.fill("missing")), "no secret"),
            (rules("other.test", header="Host"), "cannot be set"),
            (rules("a\r\nb: c"), "control character"),
        ]:
            with pytest.raises(Exception, match=cause):
                sandbox.update_network(bad)
        sandbox.update_network({})
        assert not sandbox.get_info().network.get("rules")


def test_another_owner_gets_nothing(name, other_key):
    secret = Secret.create(name, VALUE).secret_id
    assert not Secret.exists(secret, api_key=other_key)
    assert not Secret.destroy(secret, api_key=other_key)
    with pytest.raises(Exception, match="not found"):
        Secret.update(secret, VALUE, api_key=other_key)
    with pytest.raises(Exception, match="no secret"):
        Sandbox.create(network=rules(Secret.fill(name)), api_key=other_key)
