//! MCP itself: both generations, the tool definitions, and bad input.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

fn modern(params: Value) -> Value {
    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
    merged(params, json!({"_meta": meta}))
}

fn tools(client: &Client) -> Vec<Value> {
    client.request("tools/list", json!({}))["result"]["tools"].as_array().unwrap().clone()
}

fn check_flat(schema: &Value, needs_description: bool) {
    let allowed = [
        "type",
        "description",
        "properties",
        "required",
        "items",
        "enum",
        "additionalProperties",
        "minimum",
        "maximum",
    ];
    assert!(
        schema.as_object().unwrap().keys().all(|key| allowed.contains(&key.as_str())),
        "{schema}"
    );
    assert!(
        schema["type"].is_string() && (!needs_description || schema["description"].is_string()),
        "{schema}"
    );
    assert_eq!(schema["type"] == "array", schema["items"].is_object(), "{schema}");
    schema["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(_, property)| check_flat(property, true));
    ["items", "additionalProperties"]
        .iter()
        .filter_map(|key| schema.get(key))
        .for_each(|nested| check_flat(nested, false));
}

#[test]
fn the_stateless_generation_works_on_the_socket_and_on_stdio() {
    let daemon = Daemon::start();
    for client in [daemon.socket(), Client::stdio(daemon.command(&["mcp"]))] {
        let versions =
            client.request("server/discover", modern(json!({})))["result"]["supportedVersions"]
                .to_string();
        ["2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"]
            .iter()
            .for_each(|version| has(&versions, version));
        let call =
            json!({"name": "directRunCode", "arguments": {"language": "bash", "code": "echo hi"}});
        check(
            &client.outcome(client.send("tools/call", modern(call))).unwrap(),
            json!({"stdout": "hi\n"}),
        );
    }
}

#[test]
fn every_tool_is_flat_described_and_annotated_and_the_table_is_small() {
    let daemon = Daemon::start();
    let mut input_bytes = 0;
    for tool in tools(&daemon.client()) {
        check_flat(&tool["inputSchema"], false);
        check_flat(&tool["outputSchema"], false);
        for hint in ["readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"] {
            assert!(tool["annotations"][hint].is_boolean(), "{tool}");
        }
        input_bytes +=
            json!([tool["name"], tool["description"], tool["inputSchema"]]).to_string().len();
    }
    assert!(input_bytes < 26_000, "{input_bytes}");
}

#[test]
fn the_tool_reference_is_up_to_date() {
    let generated =
        std::process::Command::new(CRYOBOX).arg("tool-reference").output().unwrap().stdout;
    assert!(
        generated == include_bytes!("../../docs/tools.md"),
        "run: cryobox tool-reference > docs/tools.md"
    );
}

#[test]
fn plain_mode_has_no_structured_content() {
    let daemon = Daemon::start();
    let client = Client::stdio(daemon.command(&["mcp", "--plain"])).initialized();
    assert!(tools(&client).iter().all(|tool| tool["outputSchema"].is_null()));
    let result = &client.reply(client.start("listSandboxes", json!({})))["result"];
    check(
        result,
        json!({"structuredContent": null, "content": [{"type": "text", "text": r#"{"sandboxes":[]}"#}]}),
    );
}

#[test]
fn every_bad_message_gets_an_error_and_the_server_goes_on() {
    let daemon = Daemon::start();
    let call = |arguments: &str| {
        format!(
            r#"{{"jsonrpc":"2.0","method":"tools/call","params":{{"name":"runCode","arguments":{arguments}}},"id":"x"}}"#
        )
    };
    let lines = [
        ("not json".into(), Value::Null, -32700),
        ("[]".into(), Value::Null, -32600),
        (r#"{"jsonrpc":"2.0","id":"x"}"#.into(), json!("x"), -32600),
        (
            r#"{"jsonrpc":"2.0","id":"x","method":"tools/call","params":{"#.into(),
            json!("x"),
            -32700,
        ),
        (r#"{"jsonrpc":"2.0","id":"x","method":"no/such"}"#.into(), json!("x"), -32601),
        (r#"{"jsonrpc":"2.0","id":null,"method":"ping"}"#.into(), Value::Null, -32600),
        (call("7"), json!("x"), -32602),
        (call(r#"{"code":"\ud800"}"#), json!("x"), -32700),
        (call(&("[".repeat(5000) + &"]".repeat(5000))), json!("x"), -32600),
        (call(&format!("[{}0]", "0,".repeat(200_000))), json!("x"), -32600),
        (call(&format!(r#"{{"code":"{}"}}"#, "a".repeat(100 << 20))), json!("x"), -32600),
    ];
    for client in [daemon.client(), daemon.socket().initialized()] {
        for (line, id, code) in &lines {
            client.write_line(line);
            assert_eq!(client.reply(id.clone())["error"]["code"], *code, "{line:.100}");
        }
        let unknown = client.reply(client.start("run_code", json!({})));
        check(&unknown["error"], json!({"code": -32602}));
        has(text(&unknown["error"]["message"]), "did you mean runCode?");
        has(
            client.refused(
                "runCommand",
                json!({"sandbox_id": "s", "command": "ls"}),
                "invalid_argument",
            ),
            "did you mean cmd?",
        );
        check(
            &client.call("listSandboxes", json!({"metadata": "{}", "cursor": ""})),
            json!({"sandboxes": []}),
        );
    }
}

#[test]
fn a_connection_may_have_only_so_many_requests_in_progress() {
    let daemon = Daemon::start();
    let sandbox = Sandbox::create(daemon.socket().initialized(), json!({}));
    let job = sandbox.call("runCommand", json!({"cmd": "cat", "background": true}));
    let reads: Vec<u64> =
        (0..257).map(|_| sandbox.start("readJob", json!({"job_id": job["job_id"]}))).collect();
    has(text(&sandbox.client.reply(reads[256])["error"]["message"]), "256 requests in progress");
    sandbox.client.cancel(reads[255]);
    sandbox.on_job("controlJob", &job, json!({"close_stdin": true}));
    check(&sandbox.client.outcome(reads[0]).unwrap(), json!({"status": "ok"}));
}

#[test]
fn calls_are_answered_after_stdin_closes() {
    let daemon = Daemon::start();
    let params = modern(
        json!({"name": "directRunCode", "arguments": {"language": "bash", "code": "sleep 6; echo late"}}),
    );
    let mut child =
        daemon.command(&["mcp"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    child.stdin.take().unwrap().write_all(request.to_string().as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    check(
        &serde_json::from_slice::<Value>(&output.stdout).unwrap()["result"]["structuredContent"],
        json!({"stdout": "late\n"}),
    );
}

#[test]
fn a_client_from_before_there_were_links_gets_none() {
    let daemon = Daemon::start();
    let id = daemon.sandbox_with(json!({"image": "base"})).id;
    for (version, blocks) in [("2025-03-26", 1), ("2025-06-18", 2)] {
        let client = daemon.socket();
        let hello = json!({"protocolVersion": version, "capabilities": {}, "clientInfo": {"name": "test", "version": "0"}});
        check(&client.request("initialize", hello)["result"], json!({"protocolVersion": version}));
        client.notify("notifications/initialized", json!({}));
        let call =
            client.start("downloadSandboxFiles", json!({"sandbox_id": id, "path": "/etc/hosts"}));
        assert_eq!(client.reply(call)["result"]["content"].as_array().unwrap().len(), blocks);
    }
}
