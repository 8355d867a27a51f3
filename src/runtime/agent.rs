//! The files from which a guest runs the guest agent: this program, with its loader and libraries.
//!
//! With those, the guest agent runs in any image.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::artifacts::{ArtifactRef, ArtifactStore};
use crate::wire::{AGENT_DIR, AGENT_LOADER, AGENT_PROGRAM, MOUNTS_DIR, QUOTA_DIR, agent_command};

pub fn install(store: &ArtifactStore) -> Result<ArtifactRef> {
    install_files(store, sources())
}

pub fn install_files(
    store: &ArtifactStore,
    sources: BTreeMap<String, PathBuf>,
) -> Result<ArtifactRef> {
    let mut contents = BTreeMap::new();
    let mut hasher = Sha256::new();
    for (name, path) in sources {
        let bytes =
            fs::read(&path).with_context(|| format!("reading {path:?} for the guest agent"))?;
        hasher.update(format!("{name} {}\n", bytes.len()));
        hasher.update(&bytes);
        contents.insert(name, bytes);
    }
    let installed = store.install(&hex::encode(hasher.finalize()), |folder| {
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        for mount_point in [QUOTA_DIR, MOUNTS_DIR] {
            fs::create_dir(folder.join(&mount_point[AGENT_DIR.len() + 1..]))?;
        }
        contents.iter().try_for_each(|(name, bytes)| {
            fs::write(folder.join(name), bytes)?;
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o755))
        })
    });
    installed.with_context(|| format!("copying the guest agent into {:?}", store.path()))
}

/// The command line that runs one of the guest agent's commands in a guest.
pub fn command(agent: &ArtifactRef, verb: &str) -> Vec<String> {
    agent_command(AGENT_DIR, &agent.path, verb)
}

/// The same in a guest that may have an older guest agent. Its folder is the only one that the host
/// shares with it, so `agent` is linked into that.
pub fn command_beside(older: &ArtifactRef, agent: &ArtifactRef, verb: &str) -> Result<Vec<String>> {
    if older.name == agent.name {
        return Ok(command(agent, verb));
    }
    let folder = older.path.join(&agent.name);
    fs::create_dir_all(&folder)?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    for file in fs::read_dir(&agent.path)?.flatten().filter(|entry| entry.path().is_file()) {
        match fs::hard_link(file.path(), folder.join(file.file_name())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            linked => linked?,
        }
    }
    Ok(agent_command(&format!("{AGENT_DIR}/{}", agent.name), &agent.path, verb))
}

/// Each file's name in the guest, and its path on the host.
fn sources() -> BTreeMap<String, PathBuf> {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and `found` is the map lent below.
        let (info, found) = unsafe { (&*info, &mut *found.cast::<BTreeMap<String, PathBuf>>()) };
        // SAFETY: the name is a C string that lives as long as the library; `getauxval` only reads.
        let (path, loader_base) =
            unsafe { (CStr::from_ptr(info.dlpi_name), libc::getauxval(libc::AT_BASE)) };
        let path = path.to_string_lossy();
        // The program itself and the vDSO have no path.
        if let Some((_, name)) = path.rsplit_once('/') {
            let name = if info.dlpi_addr == loader_base { AGENT_LOADER } else { name };
            found.insert(name.into(), PathBuf::from(&*path));
        }
        0
    }
    let mut found = BTreeMap::from([(AGENT_PROGRAM.to_owned(), PathBuf::from("/proc/self/exe"))]);
    // SAFETY: `visit` has the signature that is asked for, and `found` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
