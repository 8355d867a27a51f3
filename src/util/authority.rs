//! A certificate authority of the daemon's own.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;

const DAY: Duration = Duration::from_secs(86_400);
const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----";

pub struct Authority {
    /// In PEM form.
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Makes the file if there is none. It has the key and the certificate. Blocks.
    pub fn open(path: &Path, name: &str) -> Result<Self> {
        Self::open_with(path, own_parameters(name))
    }

    /// The same, for one that can vouch for nothing outside `domain`, and so is safe to trust.
    pub fn open_for_domain(path: &Path, domain: &str) -> Result<Self> {
        let mut parameters = own_parameters(&format!("cryobox for {domain:.52}"));
        let addresses = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
        parameters.name_constraints = Some(NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName(domain.into())],
            excluded_subtrees: addresses.map(GeneralSubtree::IpAddress).into(),
        });
        Self::open_with(path, parameters)
    }

    fn open_with(path: &Path, parameters: CertificateParams) -> Result<Self> {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => create(path, &parameters),
            text => Ok(text?),
        };
        let read = |text: String| {
            let (key, certificate) = text.split_at(text.find(CERTIFICATE).unwrap_or_default());
            let issuer = Issuer::new(parameters, KeyPair::from_pem(key)?);
            Ok(Self { certificate: certificate.into(), issuer })
        };
        text.and_then(read).with_context(|| format!("opening the authority in {path:?}"))
    }

    /// For a server with these names or addresses.
    pub fn server_config(&self, hosts: Vec<String>) -> Result<ServerConfig> {
        self.issue(CertificateParams::new(hosts)?)
    }

    /// The same, valid from yesterday for 90 days. Some browsers refuse one that lasts for years.
    pub fn browser_config(&self, hosts: Vec<String>) -> Result<ServerConfig> {
        let mut parameters = CertificateParams::new(hosts)?;
        parameters.not_before = (SystemTime::now() - DAY).into();
        parameters.not_after = parameters.not_before + 90 * DAY;
        self.issue(parameters)
    }

    fn issue(&self, mut parameters: CertificateParams) -> Result<ServerConfig> {
        let key = KeyPair::generate()?;
        parameters.distinguished_name = named("cryobox");
        parameters.use_authority_key_identifier_extension = true;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.into()];
        super::tls::server_config(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))
    }
}

fn create(path: &Path, parameters: &CertificateParams) -> Result<String> {
    let (key, folder) = (KeyPair::generate()?, path.parent().unwrap_or(path));
    let text = key.serialize_pem() + &parameters.self_signed(&key)?.pem();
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
