//! Volumes in a backup. Each is a tar stream.

use std::io::{self, Write};

use super::dependencies::WhileRoom;
use super::export::Archive;
use super::{Import, Transfer, unreadable};
use crate::chunks::Cut;
use crate::engine::mounts::Volume;
use crate::engine::{MIN_RESOURCES, Result};
use crate::store::VolumeRecord;
use crate::util::folder::{self, Next, Packer};

impl Transfer {
    /// The inner error is the volume's, and spoils nothing else.
    pub(super) fn export_volume(
        &self,
        archive: &mut Archive,
        volume: &Volume,
    ) -> io::Result<anyhow::Result<()>> {
        archive.blob(Cut::Bytes, u64::MAX, |output: &mut (dyn Write + Send)| {
            let files = self.engine.runtime.snapshot_volume(&volume.disk)?;
            let mut packer = Packer::new(output, true);
            let add = |found: &folder::Found| packer.add(found).map(|_| Next::Enter);
            folder::walk(&files.open()?, add, |_, error| Err(error))?;
            Ok(packer.finish().map(drop)?)
        })
    }
}

impl Import<'_> {
    /// One that this host has already is left as it is.
    pub(super) fn read_volume(&mut self, record: &VolumeRecord) -> Result<()> {
        let (transfer, engine) = (self.transfer, &self.transfer.engine);
        if engine.volumes.get(&record.owner.parse()?, &record.name).is_some() {
            return Ok(());
        }
        let size_mb = record.size_mb.clamp(MIN_RESOURCES.disk_mb, engine.limits.disk_mb);
        // One that was full needs more than its size to be written again.
        let disk = transfer.wait(engine.runtime.new_volume(size_mb.saturating_mul(2 << 20)))?;
        disk.provide_room(disk.id(), size_mb << 20);
        let blob = self.archive.next_blob(u64::MAX).map_err(unreadable)?;
        let mut tar = tar::Archive::new(WhileRoom::new(blob, &engine.runtime.disk));
        tar.set_preserve_permissions(true);
        tar.set_preserve_ownerships(nix::unistd::geteuid().is_root());
        let unpacked = disk.open().map(|root| unpack(&mut tar, &root));
        engine.runtime.disk_pool.release(disk.id());
        unpacked?.map_err(unreadable)?;
        disk.set_limit(size_mb << 20).and_then(|()| disk.sync())?;
        transfer.wait(engine.add_stored_volume(disk, VolumeRecord { size_mb, ..record.clone() }))
    }
}

/// Whoever made the backup chose the entries, so each goes into a folder that was reached by no
/// link. Folders get their modes last, since those may forbid writing.
fn unpack(tar: &mut tar::Archive<impl io::Read>, root: &std::fs::File) -> io::Result<()> {
    let place = |path: &std::path::Path| {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidData)?;
        let parent = folder::open(root, parent, rustix::fs::OFlags::PATH)?;
        io::Result::Ok((folder::path_of(&parent).join(name), parent))
    };
    let mut folders = Vec::new();
    for entry in tar.entries()? {
        let mut entry = entry?;
        let (path, _parent) = place(&entry.path()?)?;
        match entry.header().entry_type() {
            tar::EntryType::Directory => {
                std::fs::create_dir(path)?;
                folders.push(entry);
            }
            tar::EntryType::Link => {
                let (first, _parent) = place(&entry.link_name()?.unwrap_or_default())?;
                std::fs::hard_link(first, path)?;
            }
            _ => drop(entry.unpack(path)?),
        }
    }
    for mut entry in folders.into_iter().rev() {
        let (path, _parent) = place(&entry.path()?)?;
        entry.unpack(path)?;
    }
    Ok(())
}
