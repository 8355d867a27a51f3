//! Puts in place what the operator wants in every sandbox: certificates, and files such as the
//! settings for a package mirror.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::{Result, environment, refuse};
use crate::wire::Envs;

const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// From here, `update-ca-certificates` keeps them in the bundle.
const OURS: &str = "/usr/local/share/ca-certificates/cryobox.crt";

/// Returns the variables that lead programs with bundles of their own to the certificates.
pub fn install(certificates: &str, files: &BTreeMap<String, String>) -> Result<Envs> {
    let failed = |path: &str, error| refuse(format_args!("write {path:?} for the operator"), error);
    for (path, text) in files {
        write(&environment::resolve(path), text, false).map_err(|error| failed(path, error))?;
    }
    if certificates.is_empty() {
        return Ok(Envs::new());
    }
    for path in [OURS, BUNDLE] {
        write(Path::new(path), certificates, true).map_err(|error| failed(path, error))?;
    }
    let variables = [
        ("NODE_EXTRA_CA_CERTS", OURS),
        ("PIP_CERT", BUNDLE),
        ("REQUESTS_CA_BUNDLE", BUNDLE),
        ("SSL_CERT_FILE", BUNDLE),
    ];
    Ok(variables.into_iter().map(|(name, path)| (name.into(), path.into())).collect())
}

fn write(path: &Path, text: &str, append: bool) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut file =
        File::options().create(true).write(true).append(append).truncate(!append).open(path)?;
    file.write_all(text.as_bytes())
}
