//! `cryobox console`: a link that signs a browser in.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::Result;

use super::client::Client;
use super::{print, warn};
use crate::api::control::{ConsoleLink, ControlRequest};

pub async fn console(client: &Client, no_open: bool) -> Result<()> {
    let ask = || client.ask::<ConsoleLink>(&ControlRequest::ConsoleLink, None);
    let link = ask().await?;
    if link.was_off {
        warn("HTTP is on from now on, on loopback");
    }
    // The browser gets a link of its own, so that the printed one still works.
    if let Some((browser, folder)) = desktop().filter(|_| !no_open) {
        match open(&browser, folder, &ask().await?.url) {
            Ok(()) => warn("opening your browser; if that fails, use this link"),
            Err(error) => warn(&format!("cannot run {browser} ({error}); use this link")),
        }
    }
    warn("the link signs in as you, once, within ten minutes");
    print(&format!("{}\n", link.url))
}

/// The program that opens a page, and a folder of the user's own.
fn desktop() -> Option<(String, PathBuf)> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let display = variable("WAYLAND_DISPLAY").or(variable("DISPLAY"));
    let browser = variable("BROWSER").or(display.map(|_| "xdg-open".into()))?;
    Some((browser, variable("XDG_RUNTIME_DIR")?.into()))
}

/// Other users can read a program's arguments, so the link goes by a private file.
fn open(browser: &str, folder: PathBuf, url: &str) -> Result<()> {
    let (mut file, path) = (tempfile::NamedTempFile::new_in(&folder)?, folder.join("cryobox.html"));
    let url = url.replace('&', "&amp;").replace('"', "&quot;");
    write!(file, "<!doctype html><meta http-equiv=\"refresh\" content=\"0;url={url}\">")?;
    file.persist(&path)?;
    let mut command = Command::new(browser);
    command.arg(path).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    Ok(command.spawn().map(drop)?)
}
