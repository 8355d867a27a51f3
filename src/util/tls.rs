//! The cryptography behind TLS.

#![allow(deprecated, reason = "the alternative to ring adds minutes to a first build")]

use rustls::{ClientConfig, RootCertStore};

/// Must come before any HTTP client is built. Calling it again does nothing.
pub fn install_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub fn client_config(roots: RootCertStore) -> ClientConfig {
    install_provider();
    ClientConfig::builder().with_root_certificates(roots).with_no_client_auth()
}
