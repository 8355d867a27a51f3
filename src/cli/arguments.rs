//! The commands and their arguments, as `--help` shows them.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::{
    copy, e2b, events, exec, hosts, images, jobs, project, prune, run, sandboxes, secrets, setup,
    snapshots, tokens, transfer, volumes,
};
use crate::api::control::{self, Access, Shares};

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    /// The folder for images, sandboxes and sockets [default: /var/lib/cryobox for root and the
    /// service's users, or else ~/.local/state/cryobox]
    #[arg(long, global = true, env = "CRYOBOX_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<OsString>,
    /// The daemon's configuration, in TOML [default: config.toml in /etc/cryobox or in
    /// ~/.config/cryobox, if it exists]
    #[arg(long, global = true, env = "CRYOBOX_CONFIG", value_name = "FILE")]
    pub config: Option<OsString>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the daemon in the foreground, serving MCP on its unix socket
    Serve {
        /// Also serve MCP at http://ADDR/mcp, to callers with a token
        #[arg(long, value_name = "ADDR")]
        http: Option<String>,
    },
    /// Serve MCP on stdio, starting the daemon if need be
    Mcp {
        #[command(flatten)]
        share: Share,
        /// Leave out output schemas and structured content, for clients that mishandle them
        #[arg(long)]
        plain: bool,
    },
    /// Run code in a throw-away sandbox, passing on its output and exit code
    Run(run::Arguments),
    /// Call a tool, and print its result as JSON
    Call {
        /// The tool's name, such as createSandbox
        tool: String,
        /// Its arguments as a JSON object, or - to read them from stdin
        #[arg(default_value = "{}")]
        json: String,
        #[command(flatten)]
        share: Share,
    },
    /// Make a sandbox, and print its id
    Create(Box<sandboxes::Create>),
    /// List your sandboxes
    #[command(alias = "list")]
    Ls(sandboxes::List),
    /// List a sandbox's jobs
    Ps(jobs::Ps),
    /// Print what has run in a sandbox, with its output
    Logs(jobs::Logs),
    /// Show the CPU, memory and disk that your sandboxes use, every second
    #[command(alias = "stats")]
    Top(events::Top),
    /// Print what happens to your sandboxes, jobs, snapshots and images from now on
    Events(events::Events),
    /// Open the console in a browser, and print a link to it. This turns HTTP on if it is off
    Console {
        /// Only print the link
        #[arg(long)]
        no_open: bool,
    },
    /// Run a program in a sandbox, passing on its output and exit code
    Exec(exec::Arguments),
    /// Open a shell in a sandbox
    Shell(exec::Target),
    /// Copy a file or folder into, out of or between sandboxes
    Cp(copy::Arguments),
    /// Show what a sandbox has changed in a folder that was copied into it
    Diff(project::Folders),
    /// Make those changes in the host's folder
    Apply {
        #[command(flatten)]
        folders: project::Folders,
        /// Also overwrite files that have changed on the host, and write those that its programs obey
        #[arg(short, long)]
        force: bool,
    },
    /// Destroy sandboxes, with their files
    #[command(alias = "rm")]
    Kill {
        /// Their ids or names
        #[arg(required = true, value_name = "SANDBOX")]
        sandboxes: Vec<String>,
    },
    /// Destroy your sandboxes and snapshots that are no longer used
    Prune(prune::Arguments),
    /// Write a sandbox or a snapshot, with its envs and all that it needs, to a file or a bucket
    Export {
        /// Its id or name
        #[arg(value_name = "SANDBOX_OR_SNAPSHOT")]
        subject: String,
        #[command(flatten)]
        target: transfer::Target,
    },
    /// Add what `export` wrote, and print its id
    Import(transfer::Import),
    /// Write all sandboxes, snapshots, volumes, images and tokens, with their envs, to a file or a bucket
    Backup(transfer::Target),
    /// Add whatever this host lacks of a backup
    Restore(transfer::Source),
    /// Take, list, restore and remove snapshots
    #[command(subcommand)]
    Snapshot(snapshots::Command),
    /// Build, commit, pull, push and remove images
    #[command(subcommand)]
    Image(images::Command),
    /// Make, list and remove volumes
    #[command(subcommand)]
    Volume(volumes::Command),
    /// Set, list and remove secrets, which sandboxes can use and cannot read
    #[command(subcommand)]
    Secret(secrets::Command),
    /// Make, list and revoke the tokens for HTTP
    #[command(subcommand)]
    Token(tokens::Command),
    /// List and drain the hosts of a cluster
    #[command(subcommand)]
    Host(hosts::Command),
    /// Run programs that were written for E2B
    #[command(subcommand)]
    E2b(e2b::Command),
    /// Print a script that lets a shell complete our commands
    Completions { shell: clap_complete::Shell },
    /// Get gVisor and a first image, and print the configuration for an MCP client
    Setup(setup::Arguments),
    /// Boot, hibernate and wake a sandbox, and name the remedy for whatever this host lacks
    Doctor {
        /// Also read every stored checkpoint, and name the sandboxes and snapshots with damage
        #[arg(long)]
        verify: bool,
    },
    /// Hibernate all sandboxes, stop the daemon, and wait for it
    Stop,
    /// Print the tool reference as Markdown
    #[command(hide = true)]
    ToolReference,
    /// Print the id of the user as whom the daemon runs
    #[command(hide = true)]
    DaemonUid,
    /// Enter an instance's cgroup and namespaces, and become runsc
    #[command(hide = true)]
    Confine { confinement: String, program: OsString, arguments: Vec<OsString> },
    /// Build the link of the sandbox whose kernel is this process
    #[command(hide = true)]
    Link { sentry: Option<i32> },
    /// Put host folders and volumes in a sandbox's reach
    #[command(hide = true)]
    Mount {
        #[arg(long)]
        as_service: bool,
    },
    /// Be the guest agent inside a sandbox
    #[command(hide = true)]
    Guest,
    /// Serve files inside a sandbox whose guest agent has hung
    #[command(hide = true)]
    Rescue,
    #[command(flatten)]
    Helper(crate::guest::Helper),
}

#[derive(Args)]
pub struct Share {
    /// Let tools list, copy and mount what is under this folder, read-only; may be repeated
    #[arg(long, value_name = "DIR")]
    share: Vec<PathBuf>,
    /// The same, and let sandboxes write to it
    #[arg(long, value_name = "DIR")]
    share_rw: Vec<PathBuf>,
}

impl From<Share> for Shares {
    fn from(Share { share, share_rw }: Share) -> Self {
        let with = |access| move |folder| control::Share { folder, access };
        let read_only = share.into_iter().map(with(Access::ReadOnly));
        Self::new(
            read_only.chain(share_rw.into_iter().map(with(Access::ReadWrite))).collect(),
            false,
        )
    }
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

pub fn variable(text: &str) -> Result<(String, String), &'static str> {
    pair(text).or_else(|_| {
        Ok((text.into(), std::env::var(text).or(Err("it is not set here; write NAME=VALUE"))?))
    })
}
