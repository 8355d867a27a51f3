//! Reads a Dockerfile into stages and steps. Variables are left for the build to expand, since the
//! base image may set them.

pub mod ignore;
mod lines;
mod mount;
mod parse;
#[cfg(test)]
mod tests;
pub mod words;

pub use mount::{Mount, MountKind};

pub const MAX_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("line {line} of the Dockerfile: {message}")]
pub struct Error {
    pub line: usize,
    pub message: String,
}

#[derive(Debug, PartialEq)]
pub struct Dockerfile {
    pub escape: char,
    /// The ARG instructions before the first stage, each with its line.
    pub args: Vec<(usize, String)>,
    /// There is at least one.
    pub stages: Vec<Stage>,
}

#[derive(Debug, PartialEq)]
pub struct Stage {
    pub line: usize,
    /// In lower case.
    pub name: Option<String>,
    pub image: String,
    pub platform: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    /// As it was written, on one line.
    pub text: String,
    pub instruction: Instruction,
}

#[derive(Debug, PartialEq)]
pub enum Instruction {
    Run(Run),
    Copy(Copy),
    /// These three have `NAME=VALUE` pairs, which [`words::pairs`] reads.
    Env(String),
    Arg(String),
    Label(String),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    Expose(Vec<String>),
    Volume(Vec<String>),
    StopSignal(String),
    /// It cannot matter to a sandbox.
    Ignored,
}

#[derive(Debug, PartialEq)]
pub struct Run {
    pub command: Command,
    pub mounts: Vec<Mount>,
    pub has_network: bool,
}

#[derive(Debug, PartialEq)]
pub enum Command {
    Exec(Vec<String>),
    Shell(String),
    /// A here-document that starts with `#!`.
    Script(String),
}

#[derive(Debug, Default, PartialEq)]
pub struct Copy {
    /// ADD also fetches URLs, and unpacks tarballs.
    pub is_add: bool,
    pub sources: Vec<Source>,
    pub destination: String,
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
    pub checksum: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Source {
    Path(String),
    HereDoc { name: String, text: String, expands: bool },
}

impl Step {
    /// The stages and images that it takes files from.
    pub fn inputs(&self) -> Vec<&String> {
        match &self.instruction {
            Instruction::Copy(copy) => copy.from.iter().collect(),
            Instruction::Run(run) => run.mounts.iter().filter_map(|it| it.from.as_ref()).collect(),
            _ => Vec::new(),
        }
    }
}
