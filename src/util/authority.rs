//! A certificate authority of the daemon's own.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;

const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----";

pub struct Authority {
    /// In PEM form.
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Makes the file if there is none. It has the key and the certificate. Blocks.
    pub fn open(path: &Path, name: &str) -> Result<Self> {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => create(path, name),
            text => Ok(text?),
        };
        let read = |text: String| {
            let (key, certificate) = text.split_at(text.find(CERTIFICATE).unwrap_or_default());
            let issuer = Issuer::new(own_parameters(name), KeyPair::from_pem(key)?);
            Ok(Self { certificate: certificate.into(), issuer })
        };
        text.and_then(read).with_context(|| format!("opening the authority in {path:?}"))
    }

    /// For a server with these names or addresses.
    pub fn server_config(&self, hosts: Vec<String>) -> Result<ServerConfig> {
        let (mut parameters, key) = (CertificateParams::new(hosts)?, KeyPair::generate()?);
        parameters.distinguished_name = named("cryobox");
        parameters.use_authority_key_identifier_extension = true;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.into()];
        super::tls::server_config(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))
    }
}

fn create(path: &Path, name: &str) -> Result<String> {
    let (key, folder) = (KeyPair::generate()?, path.parent().unwrap_or(path));
    let text = key.serialize_pem() + &own_parameters(name).self_signed(&key)?.pem();
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(text.as_bytes())?;
    draft.persist(path)?.sync_all()?;
    fs::File::open(folder)?.sync_all()?;
    Ok(text)
}

fn own_parameters(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = named(name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters
}

fn named(name: &str) -> DistinguishedName {
    let mut named = DistinguishedName::new();
    named.push(DnType::CommonName, name);
    named
}
