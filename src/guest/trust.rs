//! Has the guest's programs trust the gateway's certificate authority.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{Result, environment, provisioning, refuse};
use crate::wire::{CA_BUNDLE, Envs, JAVA_TRUST_STORE, OPERATORS_CERTIFICATES};

/// Where other distributions than Debian have their bundle.
const OTHER_BUNDLES: [&str; 2] = ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];
const ALIAS: &str = "cryobox";

/// Does nothing if it has been done.
pub fn add(certificate: &str) -> Result<()> {
    if fs::read_to_string(OPERATORS_CERTIFICATES).is_ok_and(|text| text.contains(certificate)) {
        return Ok(());
    }
    let other = OTHER_BUNDLES.iter().find_map(|path| fs::read_to_string(path).ok());
    let files = other.filter(|_| !Path::new(CA_BUNDLE).exists()).map(|it| (CA_BUNDLE.into(), it));
    provisioning::install(certificate, &files.into_iter().collect())?;
    add_for_java().map_err(|error| refuse("write Java's certificates", error))
}

/// Java prefers this file to its own, so that one can stay as it is.
fn add_for_java() -> io::Result<()> {
    let Some(folder) = java_security_folder() else { return Ok(()) };
    let path = folder.join(JAVA_TRUST_STORE);
    let is_ours = |store: Vec<u8>| memchr::memmem::find(&store, ALIAS.as_bytes()).is_some();
    match fs::read(&path).map_or(true, is_ours) {
        true => fs::write(path, key_store(&fs::read(CA_BUNDLE)?)),
        false => Ok(()),
    }
}

fn java_security_folder() -> Option<PathBuf> {
    let java = environment::find_program("java", &Envs::new())?.canonicalize().ok()?;
    let home = java.parent()?.parent()?;
    ["lib/security", "jre/lib/security"].iter().map(|it| home.join(it)).find(|it| it.is_dir())
}

/// In the JKS format, with Java's usual password. `keytool` would take seconds.
fn key_store(bundle: &[u8]) -> Vec<u8> {
    const HEADER: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: [u8; 4] = [0, 0, 0, 2];
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(bundle).flatten().collect();
    let mut store = [&HEADER[..], &(certificates.len() as u32).to_be_bytes()].concat();
    for (number, der) in certificates.iter().enumerate() {
        let (alias, date) = (text(&format!("{ALIAS}-{number}")), [0; 8]);
        let length = (der.len() as u32).to_be_bytes();
        store.extend(
            [&TRUSTED_CERTIFICATE[..], &alias, &date, &text("X.509"), &length, der].concat(),
        );
    }
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let signed = [&password[..], b"Mighty Aphrodite", &store].concat();
    store.extend(ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, &signed).as_ref());
    store
}
