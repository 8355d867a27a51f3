//! The cryptography behind TLS.

#![allow(deprecated, reason = "the alternative to ring adds minutes to a first build")]

use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// Must come before any HTTP client is built. Calling it again does nothing.
pub fn install_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub fn server_config(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> anyhow::Result<ServerConfig> {
    install_provider();
    Ok(ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key)?)
}

pub fn client_config(roots: RootCertStore) -> ClientConfig {
    install_provider();
    ClientConfig::builder().with_root_certificates(roots).with_no_client_auth()
}
