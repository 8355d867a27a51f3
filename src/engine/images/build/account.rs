//! Adds an account to an image by writing its files, since the image may have no `useradd`.

use std::path::Path;

use super::stage::State;
use super::{Builder, invalid};
use crate::engine::Result;
use crate::file_changes::Attributes;
use crate::image::{self, Draft};
use crate::layers::View;

const FIRST_ID: u32 = 1000;
const MAX_NAME_BYTES: usize = 32;

impl Builder<'_> {
    /// Unless it exists. It gets a group, a home, and the use of sudo if that is ever installed.
    pub(super) fn add_account(&mut self, state: &mut State, name: &str) -> Result<()> {
        let Err(missing) = state.account(name) else { return Ok(()) };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        let starts_well = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        if !starts_well || name.len() > MAX_NAME_BYTES || !name.chars().all(is_plain) {
            return Err(missing);
        }
        let (view, parent) = (state.view()?, state.files.as_ref());
        state.files = Some(self.cached(parent, ("ACCOUNT", name), |builder| {
            let mut draft = builder.draft(parent)?;
            write_account(&mut draft, &view, name)?;
            Ok(draft)
        })?);
        Ok(())
    }
}

fn write_account(draft: &mut Draft, view: &View, name: &str) -> Result<()> {
    let (users, groups) = (view.read_text("/etc/passwd"), view.read_text("/etc/group"));
    let taken: std::collections::HashSet<_> =
        ids(&users).chain(ids(&groups)).map(|(_, id)| id).collect();
    let uid = (FIRST_ID..u32::MAX).find(|id| !taken.contains(id));
    let uid = uid.ok_or_else(|| invalid("the image has no user id to spare; remove an account"))?;
    let group = ids(&groups).find(|(it, _)| *it == name).map(|(_, id)| id);
    let (gid, home) = (group.unwrap_or(uid), format!("/home/{name}"));
    let shell = if view.has_file("/bin/bash") { "/bin/bash" } else { "/bin/sh" };

    append(draft, view, "/etc/passwd", &format!("{name}:x:{uid}:{gid}::{home}:{shell}"))?;
    if group.is_none() {
        append(draft, view, "/etc/group", &format!("{name}:x:{gid}:"))?;
    }
    if view.has_file("/etc/shadow") {
        append(draft, view, "/etc/shadow", &format!("{name}:*:::::::"))?;
    }
    let (path, rule) = (format!("/etc/sudoers.d/{name}"), "ALL=(ALL:ALL) NOPASSWD: ALL");
    let rule = format!("\"{name}\" {rule}\n");
    draft.put_bytes(Path::new(&path), rule.as_bytes(), &Attributes::new(0o440))?;

    if let Some(skeleton) = view.find("/etc/skel").ok().flatten().filter(|it| it.meta.is_dir())
        && !view.has_folder(&home)
    {
        draft.copy(&skeleton, Path::new(&home), |it| it.owner = (uid, gid))?;
    }
    let own = Attributes { owner: (uid, gid), ..Attributes::new(0o755) };
    Ok(draft.put(Path::new(&home), image::Content::Folder, &own)?)
}

/// The names and ids in `/etc/passwd` or `/etc/group`.
fn ids(text: &str) -> impl Iterator<Item = (&str, u32)> {
    text.lines().filter_map(|line| {
        let mut fields = line.split(':');
        Some((fields.next()?, fields.nth(1)?.parse().ok()?))
    })
}

fn append(draft: &mut Draft, view: &View, path: &str, line: &str) -> image::Result<()> {
    let present = view.find(path)?.as_ref().map(Attributes::of_node);
    let text = format!("{}\n{line}\n", view.read_text(path).trim_end());
    let attributes = present.unwrap_or(Attributes::new(0o644));
    draft.put_bytes(Path::new(path), text.trim_start().as_bytes(), &attributes)
}
