//! The languages that the guest agent runs. Another one is a row here, and a driver in
//! `guest/drivers`.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Travels as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Language(&'static Row);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    /// The proper name, then aliases and file extensions.
    names: &'static [&'static str],
    /// A command line that prints the version. An image has the language if it has this program.
    version: &'static str,
    /// The recipe whose image has it.
    image: &'static str,
}

const TABLE: &[Row] = &[
    Row {
        names: &["python", "python3", "py", "py3", "ipython"],
        version: "python3 --version",
        image: "python",
    },
    Row { names: &["bash", "sh", "shell", "zsh"], version: "bash --version", image: "base" },
    Row {
        names: &["js", "javascript", "node", "nodejs", "mjs", "cjs"],
        version: "node --version",
        image: "node",
    },
    Row { names: &["ts", "typescript", "mts"], version: "tsc --version", image: "node" },
    Row { names: &["r", "rscript"], version: "Rscript --version", image: "r" },
    Row { names: &["java", "jsh"], version: "javac -version", image: "java" },
    Row { names: &["go", "golang"], version: "go version", image: "go" },
    Row { names: &["rust", "rs"], version: "rustc --version", image: "rust" },
    Row { names: &["c"], version: "gcc -dumpfullversion", image: "python" },
    Row { names: &["cpp", "c++", "cc", "cxx"], version: "g++ -dumpfullversion", image: "python" },
];

impl Language {
    pub const PYTHON: Self = Self(&TABLE[0]);

    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().map(Self)
    }

    /// Looks up a name, an alias or a file extension, in any case.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.trim().to_lowercase();
        Self::all().find(|language| language.0.names.contains(&name.as_str()))
    }

    pub fn name(self) -> &'static str {
        self.0.names[0]
    }

    /// Whether it has an interpreter, and is not compiled afresh for each run.
    pub fn keeps_state(self) -> bool {
        !["go", "rust", "c", "cpp"].contains(&self.name())
    }

    pub fn program(self) -> &'static str {
        self.0.version.split(' ').next().unwrap_or_default()
    }

    pub fn version_command(self) -> &'static str {
        self.0.version
    }

    pub fn image(self) -> &'static str {
        self.0.image
    }
}

impl fmt::Display for Language {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl From<Language> for String {
    fn from(language: Language) -> Self {
        language.name().into()
    }
}

impl TryFrom<String> for Language {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::named(&name).ok_or_else(|| format!("the language {name} is unknown"))
    }
}
