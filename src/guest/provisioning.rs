//! Puts in place what the operator wants in every sandbox: certificates, and files such as the
//! settings for a package mirror.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::{Result, environment, refuse};
use crate::wire::{CA_BUNDLE, OPERATORS_CERTIFICATES};

pub fn install(certificates: &str, files: &BTreeMap<String, String>) -> Result<()> {
    let failed = |path: &str, error| refuse(format_args!("write {path:?} for the operator"), error);
    for (path, text) in files {
        write(&environment::resolve_provisioned(path), text, false)
            .map_err(|error| failed(path, error))?;
    }
    if certificates.is_empty() {
        return Ok(());
    }
    for path in [OPERATORS_CERTIFICATES, CA_BUNDLE] {
        write(Path::new(path), certificates, true).map_err(|error| failed(path, error))?;
    }
    Ok(())
}

fn write(path: &Path, text: &str, append: bool) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut file =
        File::options().create(true).write(true).append(append).truncate(!append).open(path)?;
    file.write_all(text.as_bytes())
}
