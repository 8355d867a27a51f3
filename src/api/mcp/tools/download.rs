//! The tool that copies files out.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Effect, Paths, ResourceLink, Tool, ToolCall, ToolClient, worded};
use crate::api::download_url;
use crate::service::{self, Result};
use crate::wire::{Note, Source};

#[derive(Deserialize, JsonSchema)]
pub struct DownloadSandboxFiles {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// A file or folder, or a list of them. Relative paths and ~ mean the workdir.
    #[schemars(with = "String")]
    path: Paths,
    /// The user to read as. Default: the sandbox's.
    user: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Downloads {
    /// One for each path given.
    files: Vec<Download>,
    /// Things that you should know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Download {
    /// Where it came from.
    sandbox_path: String,
    /// The copy on the host, which outlives the sandbox.
    host_path: String,
    /// The same, as a URL. Over HTTP it is signed, and works for anyone who has it.
    url: String,
    /// In bytes.
    size: u64,
    /// The copy's SHA-256, in hex.
    sha256: String,
    /// When the copy is deleted, in unix seconds.
    expires_at: i64,
}

impl Download {
    pub async fn keep(
        mut download: service::Download,
        call: &ToolCall<'_>,
        notes: &mut Vec<Note>,
    ) -> Result<Self> {
        let ToolClient { service, bearer, base_url, files, .. } = *call.client;
        let signed = base_url
            .zip(bearer)
            .map(|(base, bearer)| download_url::signed(base, service.host_id(), bearer, &download));
        match if signed.is_some() { None } else { files.deliver(&download).await? } {
            Some(path) => download.host_path = path,
            None => download.keep(),
        }
        notes.append(&mut download.notes);
        let local =
            || Url::from_file_path(&download.host_path).map(String::from).unwrap_or_default();
        Ok(Self {
            url: signed.unwrap_or_else(local),
            sandbox_path: download.sandbox_path,
            host_path: download.host_path.display().to_string(),
            size: download.size,
            sha256: download.sha256,
            expires_at: download.expires_at.as_second(),
        })
    }

    pub fn link(&self) -> ResourceLink {
        let name = self.host_path.rsplit('/').next().unwrap_or_default();
        ResourceLink { uri: self.url.clone(), name: name.into(), size: self.size }
    }
}

impl Tool for DownloadSandboxFiles {
    const NAME: &str = "downloadSandboxFiles";
    const TITLE: &str = "Download files from a sandbox";
    const DESCRIPTION: &str = "\
        Copy files out of a sandbox to the host, where they stay for 24 hours; a folder comes as \
        a zip. Use it to hand results to the user, and before the sandbox ends. It does not \
        return the contents: to read a file yourself, use readSandboxFile instead. Returns each \
        copy's host_path, URL, size and SHA-256.";
    const EFFECT: Effect = Effect::Adds;
    type Output = Downloads;

    async fn run(self, call: &ToolCall<'_>) -> Result<Downloads> {
        let paths = self.path.into_list()?;
        let lease = call.enter(&self.sandbox_id).await?.with_user(self.user)?;
        let mut made = Vec::new();
        for path in paths {
            made.push(call.download(&lease, Source::Path(path)).await?);
        }
        let (mut files, mut notes) = (Vec::new(), Vec::new());
        for download in made {
            files.push(Download::keep(download, call, &mut notes).await?);
        }
        Ok(Downloads { files, notes: worded(notes) })
    }

    fn links(output: &Downloads) -> Vec<ResourceLink> {
        output.files.iter().map(Download::link).collect()
    }
}
