//! The owners, each of whom reaches the daemon in a way of their own.

use std::any::Any;

use serde_json::{Value, json};

use crate::support::*;

pub const GROUP: u32 = 61_100;

pub struct Owner {
    pub name: &'static str,
    /// Whether its clients run hogs, and never stop to think.
    pub is_greedy: bool,
    way: Way,
}

enum Way {
    Socket,
    Stdio(u32),
    Http(Web),
}

pub enum Connection {
    Lines(Client),
    Http(Web),
}

impl Owner {
    pub fn all(daemon: &Daemon) -> [Self; 4] {
        daemon.public_program();
        let owner = |name, way| Self { name, is_greedy: name == "greedy", way };
        [
            owner("root", Way::Socket),
            owner("user", Way::Stdio(61_101)),
            owner("token", Way::Http(Web::new(daemon, "token"))),
            owner("greedy", Way::Stdio(61_102)),
        ]
    }

    pub fn connect(&self, daemon: &Daemon) -> Connection {
        Connection::Lines(match &self.way {
            Way::Socket => daemon.socket().initialized(),
            Way::Stdio(uid) => {
                Client::stdio(daemon.command_as(*uid, GROUP, &["mcp"])).initialized()
            }
            Way::Http(web) => return Connection::Http(web.clone()),
        })
    }

    /// Makes calls whose answers nobody reads. The client vanishes when the result is dropped.
    pub fn call_without_reading(
        &self,
        daemon: &Daemon,
        count: usize,
        tool: &str,
        arguments: Value,
    ) -> Box<dyn Any> {
        match self.connect(daemon) {
            Connection::Lines(client) => {
                (0..count).for_each(|_| _ = client.start(tool, arguments.clone()));
                Box::new(client)
            }
            Connection::Http(web) => {
                let request = Web::request(tool, arguments);
                // The last one stops halfway.
                let sent = (0..count).map(|_| &*request).chain([&request[..20]]);
                Box::new(
                    sent.map(|body| web.begin("POST /mcp", request.len(), body))
                        .collect::<Vec<_>>(),
                )
            }
        }
    }

    /// Ends the sandbox that its clients have shared, which must be all that they have left.
    pub fn clear_up(&self, daemon: &Daemon) {
        let connection = self.connect(daemon);
        let _if_there_is_one =
            connection.call("killSandbox", json!({"sandbox_id": crate::faults::shared_name(self)}));
        check(&connection.call("listSandboxes", json!({})).unwrap(), json!({"sandboxes": []}));
        let snapshots = connection.call("listSnapshots", json!({})).unwrap();
        for kept_at_a_crash in snapshots["snapshots"].as_array().unwrap() {
            assert!(daemon.has_host_storage() && kept_at_a_crash["name"].is_null(), "{snapshots}");
            connection
                .call("deleteSnapshot", json!({"snapshot_id": kept_at_a_crash["snapshot_id"]}))
                .unwrap();
        }
        check(&connection.call("listSnapshots", json!({})).unwrap(), json!({"snapshots": []}));
    }
}

impl Connection {
    /// Fails the test if no answer comes.
    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Result<Value, String> {
        match self {
            Self::Lines(client) => client.outcome(client.start(tool, arguments)),
            Self::Http(web) => web.call(tool, arguments),
        }
    }
}
