use serde_json::json;

use crate::support::*;

/// `codes(names)` asks for all at once and gives the replies' codes; `opens` tries a connection.
const HELPERS: &str = r"import socket
def codes(names):
    channel = socket.socket(type=socket.SOCK_DGRAM)
    channel.connect((open('/etc/resolv.conf').read().split('nameserver')[1].split()[0], 53))
    for name in names:
        labels = b''.join(bytes([len(label)]) + label.encode() for label in name.split('.'))
        channel.send(bytes.fromhex('0001 0100 0001 0000 0000 0000') + labels + b'\0\0\1\0\1')
    return {channel.recv(999)[3] & 15 for _ in names}
def opens(address):
    try:
        return socket.create_connection((address, 7)).recv(1) == b'r'
    except ConnectionError:
        return False";

#[test]
fn lookups_take_turns_and_one_that_gets_no_answer_fails_for_now() {
    let (daemon, host) = TestHost::start("");
    let (sandbox, neighbour) = (daemon.sandbox(), daemon.sandbox_with(json!({"image": "base"})));
    sandbox.python(HELPERS);
    let flood = json!({"code": "codes([f'n{n}.silent.test' for n in range(40)])", "wait": 100});
    let call = sandbox.start("runCode", flood);
    eventually("the lookups have begun", || host.log().contains("silent"));
    has(neighbour.output("getent ahostsv4 a.many.test"), "203.0.113.10");
    check(&sandbox.client.outcome(call).unwrap(), json!({"value": "{2}"}));
    assert_eq!(host.log().matches(r"silent\x04test\x00\x00\x01").count(), 16);
}

#[test]
#[ignore = "slow"]
fn the_oldest_names_are_forgotten_until_they_are_looked_up_again() {
    let (daemon, _host) = TestHost::start("");
    let rules = ["a.test:7", "b.test:7", "*.many.test:80"];
    let sandbox = daemon.sandbox_with(json!({"allow_hosts": rules}));
    sandbox.python(HELPERS);
    // Once the names that a template's guest may know have been looked up for it, only these count.
    sandbox.python("opens('203.0.113.12'); codes(['a.test']); codes(['b.test'])");
    let reach = |names: &str| {
        let code = format!(
            "for name in {names}: codes([f'n{{name}}.many.test'] if name != 'b' else ['b.test'])
[opens('203.0.113.10'), opens('203.0.113.11')]"
        );
        sandbox.call("runCode", json!({"code": code, "wait": 100}))["value"].take()
    };
    assert_eq!(reach("range(63)"), "[True, True]");
    assert_eq!(reach("[63]"), "[False, True]");
    assert_eq!(reach("range(64, 4096)"), "[False, False]");
    assert_eq!(reach("'b'"), "[False, True]");
}

#[test]
fn a_result_has_so_many_network_notes() {
    let (daemon, _host) = TestHost::start("");
    let sandbox = daemon.sandbox_with(json!({"image": "base", "allow_hosts": []}));
    let run = sandbox.command("getent ahostsv4 n{1..30}.test");
    assert_eq!(run["notes"].as_array().unwrap().len(), 11);
    has(text(&run["notes"][10]), "only the first 10");
}
