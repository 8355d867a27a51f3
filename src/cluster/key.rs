//! The cluster's one secret. It is the key of the authority that vouches for hosts, and every other
//! key is derived from it.

#![allow(deprecated, reason = "as in util::tls, which installs the provider")]

use std::sync::Arc;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Outage;

const SALT_BYTES: usize = 24;

pub struct Key {
    pem: String,
    sealing: [u8; 32],
}

impl Key {
    /// In PEM form.
    pub fn generate() -> Result<String> {
        Ok(KeyPair::generate()?.serialize_pem())
    }

    pub fn parse(pem: &str) -> Result<Self> {
        KeyPair::from_pem(pem).context("the cluster's key is damaged")?;
        let key = Self { pem: pem.into(), sealing: [0; 32] };
        Ok(Self { sealing: key.derive("database"), ..key })
    }

    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(&format!("cryobox cluster {purpose}"), self.pem.as_bytes())
    }

    /// Encrypts a value as JSON. It opens only at the same `place`, so that whoever can write to
    /// the database cannot move it to another row.
    pub fn seal(&self, place: &str, value: &impl Serialize) -> Vec<u8> {
        let salt: [u8; SALT_BYTES] = rand::random();
        let mut data = serde_json::to_vec(value).expect("records are plain data");
        let (cipher, nonce) = self.cipher(&salt);
        let sealed = cipher.seal_in_place_append_tag(nonce, Aad::from(place), &mut data);
        sealed.expect("a record is far below the cipher's limit");
        [&salt[..], &data].concat()
    }

    pub fn open<T: DeserializeOwned>(&self, place: &str, sealed: &[u8]) -> Result<T, Outage> {
        let open = || {
            let (salt, data) = sealed.split_at_checked(SALT_BYTES)?;
            let ((cipher, nonce), mut data) = (self.cipher(salt), data.to_vec());
            serde_json::from_slice(cipher.open_in_place(nonce, Aad::from(place), &mut data).ok()?)
                .ok()
        };
        open().ok_or_else(|| {
            Outage::of_database(format!(
                "its record of {place:.200?} is damaged, or is from a newer cryobox"
            ))
        })
    }

    /// For a host that takes only the cluster's own hosts for clients and servers.
    pub fn tls(&self, server_name: &str) -> Result<(ServerConfig, ClientConfig)> {
        crate::util::tls::install_provider();
        let (mut authority, key) = (CertificateParams::default(), KeyPair::from_pem(&self.pem)?);
        authority.distinguished_name.push(DnType::CommonName, "cryobox cluster");
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let mut roots = RootCertStore::empty();
        roots.add(authority.self_signed(&key)?.into())?;

        let (mut own, own_key) =
            (CertificateParams::new([server_name.into()])?, KeyPair::generate()?);
        own.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let chain = vec![own.signed_by(&own_key, &Issuer::new(authority, key))?.into()];
        let private = || PrivateKeyDer::Pkcs8(own_key.serialize_der().into());
        let clients = WebPkiClientVerifier::builder(Arc::new(roots.clone())).build()?;
        let server = ServerConfig::builder().with_client_cert_verifier(clients);
        let client = ClientConfig::builder().with_root_certificates(roots);
        Ok((
            server.with_single_cert(chain.clone(), private())?,
            client.with_client_auth_cert(chain, private())?,
        ))
    }

    /// Each value has a key of its own, since a busy cluster seals too many for random nonces.
    fn cipher(&self, salt: &[u8]) -> (LessSafeKey, Nonce) {
        let key = blake3::keyed_hash(&self.sealing, salt);
        let key = UnboundKey::new(&CHACHA20_POLY1305, key.as_bytes()).expect("it has 32 bytes");
        (LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_unchanged_at_its_place_and_with_its_key() {
        let [key, other] = [(); 2].map(|()| Key::parse(&Key::generate().unwrap()).unwrap());
        let sealed = key.seal("here", &"hunter2");
        assert_eq!(key.open::<String>("here", &sealed).unwrap(), "hunter2");
        assert!(key.open::<String>("there", &sealed).is_err());
        assert!(other.open::<String>("here", &sealed).is_err());
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            assert!(key.open::<String>("here", &changed).is_err());
            assert!(key.open::<String>("here", &sealed[..at]).is_err());
        }
    }
}
