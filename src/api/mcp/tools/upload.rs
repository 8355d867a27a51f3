//! The tool that copies files in.

use std::fs::File;
use std::io::Cursor;

use base64::Engine as _;
use base64::alphabet::{STANDARD, URL_SAFE};
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Effect, LocalSource, Tool, ToolCall, ToolClient, check_count};
use crate::service::{Code, Lease, Result, Upload, UploadKind};

const MAX_PATH_BYTES: usize = 4096;

const MAX_FILES: usize = 1000;

#[derive(Deserialize, JsonSchema)]
pub struct WriteSandboxFiles {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// The files to write. Each has a save_path, and either content or file.
    file_list: Vec<Item>,
    /// When uploading a folder, also copy the files that git ignores.
    #[serde(default)]
    include_ignored: bool,
    /// The user to write as, who then owns what is new. Default: the sandbox's.
    user: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Item {
    /// Where to save it. Relative paths and ~ mean the workdir. Missing folders are created.
    save_path: String,
    /// The file's text.
    content: Option<String>,
    /// Instead of content: an http(s) URL, a data: URI, bare base64, the url of a download of
    /// yours, or the file:// URL of a file or folder that the user shares with
    /// `cryobox mcp --share`.
    file: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Written {
    /// One for each entry of file_list.
    files: Vec<WrittenFile>,
    /// Things that you should know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct WrittenFile {
    /// The absolute path in the sandbox.
    path: String,
    /// In bytes.
    size: u64,
    /// For a file: its SHA-256, in hex.
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
    /// For a folder: how many files were copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    file_count: Option<u64>,
}

impl Tool for WriteSandboxFiles {
    const NAME: &str = "writeSandboxFiles";
    const TITLE: &str = "Write files into a sandbox";
    const DESCRIPTION: &str = "\
        Create or overwrite files in a sandbox, from text, base64, a URL, or a file or folder that the \
        user shares from the host. Use it for source code and data, rather than quoting them in \
        a runCommand. A folder's contents merge into save_path. To get files out, use \
        downloadSandboxFiles instead. Returns each file's absolute path, size and SHA-256.";
    const EFFECT: Effect = Effect::Replaces;
    const OPEN_WORLD: bool = true;
    type Output = Written;

    async fn run(self, call: &ToolCall<'_>) -> Result<Written> {
        check_count("file_list", self.file_list.len(), MAX_FILES)?;
        let lease = call.enter(&self.sandbox_id).await?.with_user(self.user)?;
        // Every source but a URL is read or opened first, so that a bad entry changes nothing.
        let (mut uploads, mut notes) = (Vec::new(), Vec::new());
        for (index, item) in self.file_list.into_iter().enumerate() {
            let upload =
                open(item.content, item.file, self.include_ignored, call, &lease, &mut notes).await;
            uploads.push((
                item.save_path,
                upload.map_err(|error| error.context(format_args!("file_list[{index}]")))?,
            ));
        }
        let mut files = Vec::new();
        for (path, upload) in uploads {
            let is_folder = matches!(upload.kind, UploadKind::Folder);
            let (stored, sha256) =
                lease.upload(path, upload, &call.cancel).await.map_err(|mut error| {
                    if !files.is_empty() {
                        error.message +=
                            &format!(" (only the first {} of file_list were written)", files.len());
                    }
                    error
                })?;
            let (sha256, file_count) =
                if is_folder { (None, Some(stored.file_count)) } else { (Some(sha256), None) };
            files.push(WrittenFile { path: stored.path, size: stored.size, sha256, file_count });
        }
        Ok(Written { files, notes })
    }
}

async fn open(
    content: Option<String>,
    file: Option<String>,
    include_ignored: bool,
    call: &ToolCall<'_>,
    lease: &Lease,
    notes: &mut Vec<String>,
) -> Result<Upload> {
    let file = match (content, file) {
        (Some(text), None) => return Ok(inline(text.into_bytes())),
        (content, Some(file)) if content.as_ref().is_none_or(String::is_empty) => file,
        _ => return Err(Code::InvalidArgument.because("give either content or file, and not both")),
    };
    if let Some((name, file)) = open_download(file.trim(), call.client).await? {
        let kind = UploadKind::File { name, executable: false };
        return Ok(Upload { kind, data: Box::new(file) });
    }
    let (scheme, rest) = file.trim().split_once(':').unwrap_or_default();
    match scheme.to_lowercase().as_str() {
        "data" => decode_data_uri(rest).map(inline),
        "file" => open_local(file, include_ignored, call, notes).await,
        "http" | "https" => call.fetch(lease, file.trim()),
        _ if is_like_a_path(&file) => Err(Code::InvalidArgument.because(
            "file looks like a path; \
         for a file on the host, give its file:// URL",
        )),
        _ => decode_base64(file.as_bytes()).map(inline),
    }
}

async fn open_download(place: &str, client: &ToolClient<'_>) -> Result<Option<(String, File)>> {
    match client.service.open_download(client.owner, place) {
        None if place.len() < MAX_PATH_BYTES && place.contains("/downloads/") => {
            client.files.open_download(place.into()).await
        }
        found => Ok(found),
    }
}

/// `/home/me/data` is also valid base64, and must not be saved as ten bytes of noise.
fn is_like_a_path(file: &str) -> bool {
    let folders = [
        "/home/", "/tmp/", "/root/", "/var/", "/etc/", "/usr/", "/mnt/", "/opt/", "/Users/", "~/",
        "./", "../",
    ];
    folders.iter().any(|folder| file.starts_with(folder)) && file.len() < MAX_PATH_BYTES
}

fn inline(bytes: Vec<u8>) -> Upload {
    let name = format!("upload-{}", hex::encode(&Sha256::digest(&bytes)[..4]));
    Upload {
        kind: UploadKind::File { name, executable: false },
        data: Box::new(Cursor::new(bytes)),
    }
}

async fn open_local(
    url: String,
    include_ignored: bool,
    call: &ToolCall<'_>,
    notes: &mut Vec<String>,
) -> Result<Upload> {
    let (source, file) = call.client.files.open(url, include_ignored).await?;
    let kind = match source {
        LocalSource::File { name, executable } => UploadKind::File { name, executable },
        LocalSource::Folder { ignored, special } => {
            notes.extend((ignored > 0).then(|| {
                format!(
                    "{ignored} git-ignored files were left out; set include_ignored to copy them"
                )
            }));
            notes.extend(
                (special > 0).then(|| format!("{special} pipes, sockets or devices were left out")),
            );
            UploadKind::Folder
        }
    };
    Ok(Upload { kind, data: Box::new(file) })
}

fn decode_data_uri(rest: &str) -> Result<Vec<u8>> {
    let (kind, data) = rest.split_once(',').ok_or_else(|| {
        Code::InvalidArgument
            .because("the data: URI has no comma; write it as data:TYPE;base64,DATA")
    })?;
    let data: Vec<u8> = percent_decode_str(data).collect();
    if kind.trim().to_lowercase().ends_with(";base64") { decode_base64(&data) } else { Ok(data) }
}

/// Takes either alphabet, with or without padding and line breaks.
fn decode_base64(text: &[u8]) -> Result<Vec<u8>> {
    let text: Vec<u8> = text.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect();
    let text = text.trim_ascii();
    let config =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let decode = |alphabet| GeneralPurpose::new(alphabet, config).decode(text);
    decode(&STANDARD).or_else(|_| decode(&URL_SAFE)).map_err(|_| {
        Code::InvalidArgument.because(
            "file is not valid base64, a data: URI or an http(s) or file:// URL; for plain text, \
             use content",
        )
    })
}
