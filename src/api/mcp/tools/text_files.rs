//! Tools that read and edit one file.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pictures::{self, EncodedPicture};
use super::{Effect, Tool, ToolCall, worded};
use crate::service::Result;
use crate::wire::{Edit, LineRange, Lines};

const DEFAULT_LINES: u64 = 2000;
const PAGE_BYTES: usize = 32 << 10;

#[derive(Deserialize, JsonSchema)]
pub struct ReadSandboxFile {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// The file. Relative paths and ~ mean the workdir.
    path: String,
    /// The first line to return, counting from 1. Default 1.
    offset: Option<u64>,
    /// The most lines to return. Default 2000. A page also ends at 32 KiB.
    limit: Option<u64>,
    /// The user to read as. Default: the sandbox's.
    user: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Page {
    /// The lines, as they are in the file. Empty for a picture.
    content: String,
    /// Present if the file goes on; pass it as offset.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<u64>,
    /// Things that you should know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
    #[serde(skip)]
    pictures: Vec<EncodedPicture>,
}

impl Tool for ReadSandboxFile {
    const NAME: &str = "readSandboxFile";
    const TITLE: &str = "Read a file in a sandbox";
    const DESCRIPTION: &str = "\
        Read a text file in a sandbox, a page of lines at a time, or look at a PNG, JPEG, GIF or \
        WebP picture. Use it to see source code, logs and saved charts. To search, use \
        runCommand with grep; to hand a file to the user, use downloadSandboxFiles instead. \
        Returns the lines and where the next page starts, or the picture as an image.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Page;

    async fn run(self, call: &ToolCall<'_>) -> Result<Page> {
        let lease = call.enter(&self.sandbox_id).await?.with_user(self.user)?;
        let (offset, limit) = (self.offset.unwrap_or(1), self.limit.unwrap_or(DEFAULT_LINES));
        let range = LineRange { path: self.path.clone(), offset, limit, max_bytes: PAGE_BYTES };
        if let Some(Lines { content, next_offset, notes }) = lease.read_lines(range).await? {
            return Ok(Page { content, next_offset, notes: worded(notes), pictures: Vec::new() });
        }
        let mut notes = vec!["the file is a picture".into()];
        let pictures = pictures::fetch(call, (&lease, None), &[self.path], &mut notes).await;
        Ok(Page { content: String::new(), next_offset: None, notes: worded(notes), pictures })
    }

    fn pictures(output: Page) -> Vec<EncodedPicture> {
        output.pictures
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct EditSandboxFile {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// The file. Relative paths and ~ mean the workdir.
    path: String,
    /// The exact text to replace, with its spaces and tabs. It must occur once, unless replace_all
    /// is set.
    old_text: String,
    /// What to put in its place. May be empty.
    new_text: String,
    /// Replace every occurrence.
    #[serde(default)]
    replace_all: bool,
    /// The user to write as. Default: the sandbox's.
    user: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Edited {
    /// How many occurrences were replaced.
    replacements: u64,
}

impl Tool for EditSandboxFile {
    const NAME: &str = "editSandboxFile";
    const TITLE: &str = "Edit a file in a sandbox";
    const DESCRIPTION: &str = "\
        Replace exact text in a file in a sandbox, keeping every other byte, its line endings \
        and its mode. Use it for a small change to a file that you have read. To create a file \
        or rewrite all of it, use writeSandboxFiles instead. Returns the number of replacements; \
        with no match or several, it changes nothing and the error names the lines.";
    const EFFECT: Effect = Effect::Changes;
    type Output = Edited;

    async fn run(self, call: &ToolCall<'_>) -> Result<Edited> {
        let edit =
            Edit { path: self.path, old: self.old_text, new: self.new_text, all: self.replace_all };
        let lease = call.enter(&self.sandbox_id).await?.with_user(self.user)?;
        Ok(Edited { replacements: lease.edit(edit).await? })
    }
}
