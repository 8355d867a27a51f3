"""What a caller gets who has only an id, or a token that is for something else."""

import os

import httpx
from e2b_code_interpreter import Sandbox

CONTROL = """GET /sandboxes/{id}, DELETE /sandboxes/{id}, POST /sandboxes/{id}/connect,
POST /v2/sandboxes/{id}/connect, POST /sandboxes/{id}/resume, POST /sandboxes/{id}/pause,
POST /sandboxes/{id}/refreshes, PUT /sandboxes/{id}/paused-retention, PUT /sandboxes/{id}/network,
POST /sandboxes/{id}/snapshots, POST /sandboxes/{id}/fork, GET /sandboxes/{id}/metrics"""
PROCESS = "Start Connect List Update SendInput StreamInput SendSignal CloseStdin"
FILESYSTEM = (
    "Stat MakeDir Move ListDir Remove WatchDir CreateWatcher GetWatcherEvents RemoveWatcher"
)
CONTEXTS = """GET /contexts, POST /contexts, DELETE /contexts/python,
POST /contexts/python/restart"""
INSIDE = ",".join(
    ["GET /health, GET /files?path=/etc/passwd, POST /files?path=new, POST /execute"]
    + [f"POST /process.Process/{name}" for name in PROCESS.split()]
    + [f"POST /filesystem.Filesystem/{name}" for name in FILESYSTEM.split()]
)


def send(route, headers, **options):
    method, path = route.split()
    return httpx.request(method, os.environ["E2B_API_URL"] + path, headers=headers, **options)


def statuses(routes, headers):
    return {send(route, headers, json={}).status_code for route in routes.split(",")}


def aimed_at(sandbox, port):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def test_another_owner_finds_nothing(sandbox, other_key):
    routes, theirs = CONTROL.format(id=sandbox.sandbox_id), {"X-API-Key": other_key}
    assert statuses(routes, theirs) == {404}
    assert statuses(routes, {"X-API-Key": "e2b_00"}) == {401}
    assert statuses(routes, {}) <= {401, 404}
    assert Sandbox.list(api_key=other_key).next_items() == []
    measured = send(f"GET /sandboxes/metrics?sandbox_ids={sandbox.sandbox_id}", theirs)
    assert measured.json() == {"sandboxes": {}}
    assert sandbox.is_running()


def test_only_its_own_token_reaches_into_a_sandbox(sandbox, other_key):
    with Sandbox.create(api_key=other_key) as theirs, Sandbox.create() as sibling:
        tokens = ["", other_key]
        for other in [theirs, sibling]:
            tokens += [other._envd_access_token, other.traffic_access_token]
        for token in tokens:
            names = ["X-Access-Token", "E2B-Traffic-Access-Token", "X-API-Key"]
            headers = aimed_at(sandbox, 49999) | dict.fromkeys(names, token)
            assert statuses(f"{INSIDE},{CONTEXTS}", headers) == {401}


def test_a_traffic_token_opens_ports_and_runs_no_code():
    with Sandbox.create(network={"allow_public_traffic": False}) as sandbox:
        token = sandbox.traffic_access_token
        traffic = {"E2B-Traffic-Access-Token": token, "X-Access-Token": token}
        assert statuses(INSIDE, aimed_at(sandbox, 49983) | traffic) == {401}
        sandbox.commands.run("python3 -m http.server 8000", background=True)
        sandbox.commands.run("until curl -s localhost:8000; do sleep 0.1; done")
        assert statuses("GET /", aimed_at(sandbox, 8000)) == {403}
        assert statuses("GET /", aimed_at(sandbox, 8000) | traffic) == {200}


def test_traffic_does_not_undo_a_pause(sandbox):
    sandbox.pause()
    traffic = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    assert statuses("GET /", aimed_at(sandbox, 8000) | traffic) == {502}
    assert statuses("GET /", aimed_at(sandbox, 8000)) == {502}
    assert not sandbox.is_running()


def test_what_is_not_supported_says_so():
    key = {"X-API-Key": os.environ["E2B_API_KEY"]}
    route = send("GET /teams", key)
    assert route.status_code == 501
    assert "does not support GET /teams" in route.json()["message"]
    field = send("POST /v2/sandboxes", key, json={"templateID": "base", "gpus": 8})
    assert field.status_code == 400
    assert "gpus" in field.json()["message"]
    large = send("POST /v2/sandboxes", key, content=b" " * (17 << 20))
    assert "16 MiB" in large.json()["message"]
    assert Sandbox.list().next_items() == []


def test_rules_too_large_to_hold_are_refused_at_once():
    headers = dict.fromkeys(map(str, range(40_000)), "")
    rules = {"rules": {"x" * (8 << 20): [{"transform": {"headers": headers}}]}}
    key = {"X-API-Key": os.environ["E2B_API_KEY"]}
    assert "100 headers" in send("PUT /sandboxes/none/network", key, json=rules).json()["message"]
