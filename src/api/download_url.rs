//! The signed URL from which a caller over HTTP gets a download.

use percent_encoding::utf8_percent_encode;
use serde_json::json;

use super::site::RESERVED;
use crate::service::{Bearer, Download};

/// In a cluster, it names the `host` that has the file.
pub fn signed(base: &str, host: Option<&str>, bearer: &Bearer, download: &Download) -> String {
    let mut parts = download.host_path.iter().rev().map(|part| part.to_string_lossy());
    let (name, folder) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let expires = download.expires_at.as_second();
    format!(
        "{base}/downloads/{folder}/{}?by={}&expires={expires}&signature={}{}",
        utf8_percent_encode(&name, RESERVED),
        bearer.name,
        bearer.sign(&signed_text(&folder, &name, expires)),
        host.map(|id| format!("&host={id}")).unwrap_or_default()
    )
}

pub fn signed_text(folder: &str, name: &str, expires: i64) -> String {
    json!([folder, name, expires]).to_string()
}
