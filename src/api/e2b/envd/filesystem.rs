//! Envd's Filesystem service, but for its watchers.

use std::path::Path;

use axum::Router;
use axum::routing::post;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Visitor;
use super::connect::{Message, Result, RpcError};
use crate::api::e2b::Routes;
use crate::api::e2b::body::Json;
use crate::wire::{FileInfo, FileKind, FileOperation};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Place {
    path: String,
    /// For a listing.
    depth: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Move {
    source: String,
    destination: String,
}

pub fn routes() -> Routes {
    Router::new()
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/MakeDir", post(make_folder))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/ListDir", post(list))
        .route("/filesystem.Filesystem/Remove", post(remove))
}

async fn stat(visitor: Visitor, Message(place): Message<Place>) -> Result<Json<Value>> {
    let found = operate(&visitor, "e2b.files.stat", place.path, FileOperation::Stat).await?;
    Ok(Json(json!({"entry": found.first()})))
}

async fn make_folder(visitor: Visitor, Message(place): Message<Place>) -> Result<Json<Value>> {
    let exists = format!("directory already exists: {:.500}", place.path);
    let made = operate(&visitor, "e2b.files.mkdir", place.path, FileOperation::MakeFolder).await?;
    Ok(Json(json!({"entry": made.first().ok_or_else(|| RpcError::already_exists(exists))?})))
}

async fn rename(visitor: Visitor, Message(asked): Message<Move>) -> Result<Json<Value>> {
    let operation = FileOperation::Move { to: asked.destination };
    let moved = operate(&visitor, "e2b.files.move", asked.source, operation).await?;
    Ok(Json(json!({"entry": moved.first()})))
}

async fn list(visitor: Visitor, Message(place): Message<Place>) -> Result<Json<Value>> {
    let operation = FileOperation::List { depth: place.depth.max(1) };
    Ok(Json(json!({"entries": operate(&visitor, "e2b.files.list", place.path, operation).await?})))
}

async fn remove(visitor: Visitor, Message(place): Message<Place>) -> Result<Json<Value>> {
    // It would mean the working folder, and is more likely a variable that was never set.
    if place.path.is_empty() {
        return Err(super::connect::invalid("give the path to remove").into());
    }
    operate(&visitor, "e2b.files.remove", place.path, FileOperation::Remove).await?;
    Ok(Json(json!({})))
}

async fn operate(
    visitor: &Visitor,
    action: &'static str,
    path: String,
    operation: FileOperation,
) -> Result<Vec<Value>> {
    let found = visitor
        .call_on_files(action, async |_, lease| lease.operate(path, operation).await)
        .await?;
    Ok(found.iter().map(entry).collect())
}

pub fn entry(info: &FileInfo) -> Value {
    let kind = match info.kind {
        FileKind::Directory => "FILE_TYPE_DIRECTORY",
        FileKind::Symlink => "FILE_TYPE_SYMLINK",
        FileKind::File | FileKind::Other => "FILE_TYPE_FILE",
    };
    json!({
        "name": name_of(&info.path),
        "type": kind,
        "path": info.path,
        "size": info.size.to_string(),
        "mode": info.mode & 0o777,
        "permissions": permissions(info.mode),
        "owner": info.owner,
        "group": info.group,
        "modifiedTime": Timestamp::new(info.modified.0, info.modified.1).unwrap_or_default(),
        "symlinkTarget": info.link_target,
        "metadata": info.labels,
    })
}

pub fn name_of(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}

/// As Go writes them.
fn permissions(mode: u32) -> String {
    let kind = match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let letters = bits.map(|(letter, bit)| if mode >> bit & 1 == 1 { letter } else { '-' });
    std::iter::once(kind).chain(letters).collect()
}
