//! Takes runsc and the guest agent from one host to another, as lists of files. Every function
//! blocks.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::binaries::{self, RUNSC, RUNSC_SIDECARS};
use super::{Runtime, agent};
use crate::artifacts::{ArtifactRef, ArtifactStore};

#[derive(Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProgramKind {
    Runsc,
    Agent,
}

/// A program that is being received, and cannot be run yet.
pub struct IncomingProgram {
    folder: ArtifactRef,
}

/// The paths of a program's files, in order. A runsc that is a wrapper script has none.
pub fn files_of(program: &Path) -> io::Result<Vec<String>> {
    let mut files = Vec::new();
    for folder in
        ["", RUNSC_SIDECARS].map(Path::new).into_iter().filter(|it| program.join(it).is_dir())
    {
        for entry in fs::read_dir(program.join(folder))? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                files.push(folder.join(entry.file_name()).to_string_lossy().into());
            }
        }
    }
    files.sort();
    Ok(files)
}

/// The SHA-256 of each file's path, size and content. A runsc's name in the store would not do,
/// since that guards only against accidents.
pub fn hash_of(program: &Path) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 256 << 10]);
    for name in files_of(program)? {
        let mut file = File::open(program.join(&name))?;
        hasher.update(format!("{name} {}\n", file.metadata()?.len()));
        while let count @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
        }
    }
    Ok(hex::encode(hasher.finalize()))
}

impl IncomingProgram {
    /// `name` is from an archive, and so may be anything. Returns the file's size.
    pub fn add(&self, name: &str, mut content: impl Read) -> io::Result<u64> {
        let sidecar = name.strip_prefix(RUNSC_SIDECARS).and_then(|rest| rest.strip_prefix('/'));
        if !is_plain_name(sidecar.unwrap_or(name)) {
            return Err(crate::chunks::damaged("a program's file has a bad name"));
        }
        let path = self.folder.path.join(name);
        io::copy(
            &mut content,
            &mut File::options().write(true).create_new(true).mode(0o600).open(path)?,
        )
    }
}

impl Runtime {
    /// The program that this host has by this name, which is from an archive.
    pub fn find_program(&self, kind: ProgramKind, name: &str) -> Option<ArtifactRef> {
        let program = is_plain_name(name).then(|| self.programs(kind).acquire(name));
        program.filter(|program| program.path.exists())
    }

    pub fn receive_program(&self) -> io::Result<IncomingProgram> {
        let folder = self.new_checkpoint();
        fs::create_dir_all(folder.path.join(RUNSC_SIDECARS))?;
        Ok(IncomingProgram { folder })
    }

    /// It gets the name that its content gives it, whatever it had before.
    pub fn install_program(
        &self,
        kind: ProgramKind,
        IncomingProgram { folder }: IncomingProgram,
        hash: &str,
    ) -> io::Result<ArtifactRef> {
        if hash_of(&folder.path)? != hash {
            return Err(crate::chunks::damaged("a program does not match its hash"));
        }
        let files =
            files_of(&folder.path)?.into_iter().map(|it| (it.clone(), folder.path.join(it)));
        let files: std::collections::BTreeMap<_, _> = files.collect();
        for path in files.values() {
            fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
        }
        match kind {
            ProgramKind::Runsc => binaries::install_runsc(&self.runscs, &folder.path.join(RUNSC)),
            ProgramKind::Agent => agent::install_files(&self.agents, files).map_err(|error| {
                error.downcast().unwrap_or_else(|error| io::Error::other(format!("{error:#}")))
            }),
        }
    }

    fn programs(&self, kind: ProgramKind) -> &ArtifactStore {
        match kind {
            ProgramKind::Runsc => &self.runscs,
            ProgramKind::Agent => &self.agents,
        }
    }
}

/// Whether it can only name an entry of the folder that it is joined to.
pub fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._+-".contains(c);
    (1..=128).contains(&name.len()) && !name.starts_with('.') && name.chars().all(is_plain)
}
