//! The files from which a guest runs its agent: this program, with its loader and libraries.
//!
//! They are copied into a folder named by their content, so that the agent runs in any image and
//! an upgrade of cryobox or of the host's libc changes nothing under a running sandbox.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::wire::AGENT_DIR;

const PROGRAM: &str = "cryobox";
const LOADER: &str = "ld.so";

pub struct AgentFiles {
    pub digest: String,
    pub folder: PathBuf,
    dynamic: bool,
}

impl AgentFiles {
    /// Copies the files into `store`, and removes those of other versions.
    pub fn install(store: &Path) -> Result<Self> {
        let mut contents = BTreeMap::new();
        let mut hasher = Sha256::new();
        for (name, path) in sources() {
            let bytes =
                fs::read(&path).with_context(|| format!("reading {path:?} for the guest agent"))?;
            hasher.update(format!("{name} {}\n", bytes.len()));
            hasher.update(&bytes);
            contents.insert(name, bytes);
        }
        let digest = hex::encode(hasher.finalize());
        let files =
            Self { folder: store.join(&digest), digest, dynamic: contents.contains_key(LOADER) };
        files
            .write(store, &contents)
            .with_context(|| format!("copying the guest agent into {store:?}"))?;
        Ok(files)
    }

    /// The command that starts the agent in a guest.
    pub fn command(&self) -> Vec<String> {
        let loader = [format!("{AGENT_DIR}/{LOADER}"), "--library-path".into(), AGENT_DIR.into()];
        let agent = [format!("{AGENT_DIR}/{PROGRAM}"), "guest".into()];
        loader.into_iter().filter(|_| self.dynamic).chain(agent).collect()
    }

    fn write(&self, store: &Path, contents: &BTreeMap<String, Vec<u8>>) -> std::io::Result<()> {
        fs::create_dir_all(store)?;
        for entry in fs::read_dir(store)? {
            let other = entry?.path();
            if other != self.folder {
                fs::remove_dir_all(other)?;
            }
        }
        if self.folder.exists() {
            return Ok(());
        }
        let staging = store.join("staging");
        fs::create_dir(&staging)?;
        fs::set_permissions(&staging, Permissions::from_mode(0o755))?;
        for (name, bytes) in contents {
            let path = staging.join(name);
            fs::write(&path, bytes)?;
            fs::set_permissions(&path, Permissions::from_mode(0o755))?;
            fs::File::open(path)?.sync_all()?;
        }
        fs::rename(staging, &self.folder)
    }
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
            let name = if info.dlpi_addr == loader_base { LOADER } else { name };
            found.insert(name.into(), PathBuf::from(&*path));
        }
        0
    }
    let mut found = BTreeMap::from([(PROGRAM.to_owned(), PathBuf::from("/proc/self/exe"))]);
    // SAFETY: `visit` has the signature that is asked for, and `found` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
