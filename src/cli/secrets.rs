//! `cryobox secret`: values that sandboxes can send to chosen hosts, and cannot read.

use std::io::{self, IsTerminal, Read, Write};

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytes;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};

use super::client::Client;
use super::print;
use super::table::table;
use crate::api::control::{ControlRequest, MAX_SECRET_BYTES, NewSecret, SecretInfo};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add or change a secret, whose value is read from stdin
    #[command(alias = "create")]
    Set {
        /// The variable that holds its placeholder in a sandbox
        name: String,
        /// A host that may get it: NAME, *.NAME or an address, with an optional :PORT; may be
        /// repeated [default: those that it has]
        #[arg(long = "host", value_name = "HOST", num_args = 1..)]
        hosts: Vec<String>,
        /// Also send it without TLS
        #[arg(long)]
        allow_http: bool,
    },
    /// List your secrets, without their values
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove secrets. Sandboxes that have them then send only the placeholder
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Set { name, hosts, allow_http } => {
            let value = super::until_interrupted(read_value()).await?;
            let request = ControlRequest::SetSecret(NewSecret { name, value, hosts, allow_http });
            print(&format!("{}\n", client.ask::<SecretInfo>(&request, None).await?.name))
        }
        Command::Ls { json } => {
            let secrets: Vec<SecretInfo> = client.ask(&ControlRequest::ListSecrets, None).await?;
            if json {
                return print(&format!("{:#}\n", serde_json::json!(secrets)));
            }
            let row = |it: SecretInfo| {
                let http = if it.allow_http { " (also without TLS)" } else { "" };
                [it.name, it.hosts.join(", ") + http, format!("{:.0}", it.updated_at)]
            };
            print(&table(["NAME", "HOSTS", "UPDATED"], secrets.into_iter().map(row)))
        }
        Command::Rm { names } => {
            for name in names {
                client
                    .ask::<()>(&ControlRequest::RemoveSecret { name: name.clone() }, None)
                    .await?;
                print(&format!("{name}\n"))?;
            }
            Ok(())
        }
    }
}

async fn read_value() -> Result<String> {
    let hidden = io::stdin().is_terminal().then(HiddenInput::start).transpose()?;
    let is_typed = hidden.is_some();
    let read = move || match is_typed {
        true => io::stdin().lines().next().unwrap_or(Ok(String::new())),
        false => io::read_to_string(DecodeReaderBytes::new(
            io::stdin().take(4 * MAX_SECRET_BYTES as u64),
        )),
    };
    tokio::task::spawn_blocking(read).await?.context("cannot read the value from stdin as text")
}

/// While this lives, the terminal does not show what is typed.
struct HiddenInput(nix::sys::termios::Termios);

impl HiddenInput {
    fn start() -> Result<Self> {
        let (before, mut hidden) = (tcgetattr(io::stdin())?, tcgetattr(io::stdin())?);
        hidden.local_flags = (hidden.local_flags - LocalFlags::ECHO) | LocalFlags::ECHONL;
        tcsetattr(io::stdin(), SetArg::TCSANOW, &hidden)?;
        write!(io::stderr(), "Value: ")?;
        Ok(Self(before))
    }
}

impl Drop for HiddenInput {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
