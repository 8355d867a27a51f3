//! The languages that the agent runs.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    Python,
    Bash,
}

struct Row {
    language: Language,
    /// The proper name, then aliases and file extensions.
    names: &'static [&'static str],
    /// The program that an image must have.
    program: &'static str,
    /// The recipe whose image has it.
    image: &'static str,
}

const TABLE: &[Row] = &[
    Row {
        language: Language::Python,
        names: &["python", "python3", "py", "py3", "ipython"],
        program: "python3",
        image: "python",
    },
    Row {
        language: Language::Bash,
        names: &["bash", "sh", "shell", "zsh"],
        program: "bash",
        image: "base",
    },
];

impl Language {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().map(|row| row.language)
    }

    /// Looks up a name, an alias or a file extension, in any case.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.trim().to_lowercase();
        TABLE.iter().find(|row| row.names.contains(&name.as_str())).map(|row| row.language)
    }

    pub fn program(self) -> &'static str {
        self.row().program
    }

    pub fn image(self) -> &'static str {
        self.row().image
    }

    fn row(self) -> &'static Row {
        TABLE.iter().find(|row| row.language == self).expect("every language has a row")
    }
}

impl fmt::Display for Language {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.row().names[0])
    }
}
