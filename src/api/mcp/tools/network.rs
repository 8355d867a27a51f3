//! The arguments that set a sandbox's network, and the tool that exposes its ports.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Effect, Tool, ToolCall};
use crate::service::Result;
use crate::wire::NetworkMode;

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    None,
    Public,
    Allowlist,
}

impl From<Network> for NetworkMode {
    fn from(network: Network) -> Self {
        match network {
            Network::None => Self::None,
            Network::Public => Self::Public,
            Network::Allowlist => Self::Allowlist,
        }
    }
}

impl From<NetworkMode> for Network {
    fn from(mode: NetworkMode) -> Self {
        match mode {
            NetworkMode::None => Self::None,
            NetworkMode::Public => Self::Public,
            NetworkMode::Allowlist => Self::Allowlist,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct ExposePort {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// The TCP port that a server in the sandbox listens on, or will.
    #[schemars(range(min = 1, max = 65535))]
    port: u16,
    /// Stop forwarding this port, cut its connections, and revoke its links.
    #[serde(default)]
    close: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Exposed {
    /// The port in the sandbox.
    port: u16,
    /// The port on the host's loopback that leads to it, unless it has been closed.
    #[serde(skip_serializing_if = "Option::is_none")]
    host_port: Option<u16>,
    /// Where a browser on the host finds it, if it speaks HTTP.
    #[serde(skip_serializing_if = "Option::is_none")]
    url: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ExposedWithLink {
    #[serde(flatten)]
    exposed: Exposed,
    /// A link for a browser, if the daemon serves HTTP. It works for 24 hours, for anyone who has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    preview_url: Option<String>,
}

impl Exposed {
    pub fn new(port: u16, host_port: Option<u16>) -> Self {
        Self { port, host_port, url: host_port.map(|port| format!("http://127.0.0.1:{port}")) }
    }
}

impl Tool for ExposePort {
    const NAME: &str = "exposePort";
    const TITLE: &str = "Expose a sandbox's port on the host";
    const DESCRIPTION: &str = "\
        Forward a TCP port on the host's loopback to a server in a sandbox, even one bound to \
        localhost. Use it to let the user open a web app or database that you started with \
        runCommand; to test a server yourself, run curl in the sandbox instead. A connection wakes \
        the sandbox, and the address stays the same. Returns host_port and url, and if the daemon \
        serves HTTP a private preview_url.";
    const EFFECT: Effect = Effect::Replaces;
    type Output = ExposedWithLink;

    async fn run(self, call: &ToolCall<'_>) -> Result<ExposedWithLink> {
        let exposed = call.expose(&self.sandbox_id, self.port, !self.close).await?;
        let preview_url = call.preview_link(&self.sandbox_id, self.port).await?;
        Ok(ExposedWithLink { exposed: Exposed::new(self.port, exposed), preview_url })
    }
}
