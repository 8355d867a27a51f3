//! The tool that lists files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Effect, Paths, Tool, ToolCall, is_false, local_path};
use crate::service::{Code, Result};
use crate::wire::{self, FileKind};

/// For one call, whatever the number of paths.
const MAX_ENTRIES: usize = 1000;

#[derive(Deserialize, JsonSchema)]
pub struct ListSandboxFiles {
    /// The sandbox's id or name. Needed for any path but a file:// URL.
    sandbox_id: Option<String>,
    /// A file or folder, or a list of them. Relative paths and ~ mean the workdir. A file:// URL
    /// means what the user shares of the host.
    #[schemars(with = "String")]
    path: Paths,
    /// How many levels of folders to list. Default 1.
    #[schemars(range(max = 64))]
    depth: Option<u32>,
    /// The user to read as. Default: the sandbox's.
    user: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Listings {
    /// One for each path given.
    paths: Vec<Listing>,
    /// Things that you should know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct Listing {
    /// The absolute path.
    path: String,
    /// What is there.
    path_type: PathType,
    /// A folder's contents, or the file itself.
    file_list: Vec<Entry>,
    /// There are more entries than these.
    #[serde(default, skip_serializing_if = "is_false")]
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum PathType {
    File,
    Directory,
    NotExists,
}

#[derive(Serialize, JsonSchema)]
struct Entry {
    /// The last part of the path.
    name: String,
    /// The absolute path.
    path: String,
    /// Links are not followed.
    r#type: EntryType,
    /// In bytes; 0 for a folder.
    size: u64,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum EntryType {
    File,
    Directory,
    Symlink,
    Other,
}

impl Tool for ListSandboxFiles {
    const NAME: &str = "listSandboxFiles";
    const TITLE: &str = "List files in a sandbox";
    const DESCRIPTION: &str = "\
        List what is at one or more paths in a sandbox, or in a shared host folder. Use it to see what a run produced, or \
        whether a path exists. It does not search or show contents: for those, use runCommand \
        with find or grep, or readSandboxFile. Returns for each path its type and its entries' \
        names, types and sizes, up to 1000 entries in all.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Listings;

    async fn run(self, call: &ToolCall<'_>) -> Result<Listings> {
        let wanted = self.path.into_list()?;
        let is_on_host = |path: &String| path.starts_with("file:/");
        let lease = match self.sandbox_id {
            _ if wanted.iter().all(is_on_host) => None,
            Some(sandbox) => Some(call.enter(&sandbox).await?.with_user(self.user)?),
            None => {
                return Err(Code::InvalidArgument.because(
                    "sandbox_id is missing or empty; give it, or the file:// URL of a shared folder",
                ));
            }
        };
        let (count, mut entries_left, mut paths) = (wanted.len(), MAX_ENTRIES, Vec::new());
        for (done, path) in wanted.into_iter().enumerate() {
            let (depth, limit) = (self.depth.unwrap_or(1), entries_left / (count - done));
            let mut listing = match lease.as_ref().filter(|_| !is_on_host(&path)) {
                Some(lease) => lease.list_files(path, depth, limit).await?,
                None => call.client.files.list(local_path(&path)?, depth, limit).await?,
            };
            listing.entries.truncate(limit);
            entries_left -= listing.entries.len();
            paths.push(Listing::from(listing));
        }
        let note = format!(
            "the listing stops at {MAX_ENTRIES} entries; list a smaller folder, or use runCommand \
             with find"
        );
        let notes =
            paths.iter().any(|listing| listing.truncated).then_some(note).into_iter().collect();
        Ok(Listings { paths, notes })
    }
}

impl From<wire::Listing> for Listing {
    fn from(listing: wire::Listing) -> Self {
        let path_type = match listing.kind {
            None => PathType::NotExists,
            Some(FileKind::Directory) => PathType::Directory,
            Some(_) => PathType::File,
        };
        let file_list = listing.entries.into_iter().map(Entry::from).collect();
        Self { path: listing.path, path_type, file_list, truncated: listing.truncated }
    }
}

impl From<wire::Entry> for Entry {
    fn from(wire::Entry { name, path, kind, size }: wire::Entry) -> Self {
        let r#type = match kind {
            FileKind::File => EntryType::File,
            FileKind::Directory => EntryType::Directory,
            FileKind::Symlink => EntryType::Symlink,
            FileKind::Other => EntryType::Other,
        };
        Self { name, path, r#type, size }
    }
}
