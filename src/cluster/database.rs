//! Connections to PostgreSQL. Each statement is a transaction of its own, and has a deadline.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use deadpool_postgres::{Manager, Object, Pool};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::time::timeout;
use tokio_postgres::error::{DbError, Severity, SqlState};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{Outage, Result, Settings};
use crate::util::tls;

/// They are opened as they are needed. The lease has one more.
const CONNECTIONS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(10);

pub type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Clone)]
pub struct Database {
    pool: Pool,
    timeout: Duration,
    server: Arc<(Config, MakeRustlsConnect)>,
}

pub struct Address {
    config: Config,
    verifies: bool,
    authorities: Option<PathBuf>,
}

impl Address {
    pub fn has_password(&self) -> bool {
        self.config.get_password().is_some()
    }
}

/// As in libpq, the server's certificate counts only with `verify-ca` or `verify-full`, or with
/// `sslrootcert`. Then TLS is required, and the certificate must have the server's name.
pub fn parse_url(text: &str) -> Option<Address> {
    let (base, query) = text.trim().split_once('?').unwrap_or((text.trim(), ""));
    let (mut kept, mut verifies, mut authorities) = (Vec::new(), false, None);
    for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
        match (&*key, &*value) {
            ("sslrootcert", path) => {
                (verifies, authorities) = (true, (path != "system").then(|| path.into()));
            }
            ("sslmode", "verify-ca" | "verify-full") => verifies = true,
            _ => kept.push(format!("{key}={}", utf8_percent_encode(&value, NON_ALPHANUMERIC))),
        }
    }
    kept.extend(verifies.then(|| "sslmode=require".into()));
    let config: Config = format!("{base}?{}", kept.join("&")).parse().ok()?;
    // What follows an @ in a password would be taken for the server, and shown in errors.
    let is_url = base.starts_with("postgres") && base.matches('@').count() <= 1;
    (is_url && !config.get_hosts().is_empty()).then_some(Address { config, verifies, authorities })
}

impl Database {
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        let Address { mut config, verifies, authorities } =
            parse_url(&settings.database).context("cluster.database is not a URL")?;
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        config.application_name("cryobox").connect_timeout(TIMEOUT).tcp_user_timeout(TIMEOUT);
        let tls = match verifies {
            true => tls::client_config(roots(authorities)?),
            false => tls::unverified_client_config(),
        };
        let server = Arc::new((config, MakeRustlsConnect::new(tls)));
        Ok(Self::pooled(server, CONNECTIONS, TIMEOUT))
    }

    /// A connection that waits behind no other work.
    pub fn dedicated(&self, timeout: Duration) -> Self {
        Self::pooled(self.server.clone(), 1, timeout)
    }

    fn pooled(server: Arc<(Config, MakeRustlsConnect)>, size: usize, timeout: Duration) -> Self {
        let manager = Manager::new(server.0.clone(), server.1.clone());
        let pool = Pool::builder(manager).max_size(size).build().expect("it has no timeouts");
        Self { pool, timeout, server }
    }

    pub async fn query(&self, statement: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let client = self.connect().await?;
        let work =
            async { client.query(&client.prepare_cached(statement).await?, parameters).await };
        let answer = timeout(self.timeout, work).await;
        conclude(client, answer)
    }

    /// Returns whether it has changed a row.
    pub async fn execute(&self, statement: &str, parameters: Parameters<'_>) -> Result<bool> {
        let client = self.connect().await?;
        let work =
            async { client.execute(&client.prepare_cached(statement).await?, parameters).await };
        let answer = timeout(self.timeout, work).await;
        Ok(conclude(client, answer)? > 0)
    }

    /// Several statements, as one transaction.
    pub async fn run_script(&self, script: &str) -> Result<()> {
        let client = self.connect().await?;
        let answer = timeout(self.timeout, client.batch_execute(script)).await;
        conclude(client, answer)
    }

    async fn connect(&self) -> Result<Object> {
        match timeout(self.timeout, self.pool.get()).await {
            Ok(Err(deadpool_postgres::PoolError::Backend(error))) => Err(outage(error)),
            Ok(client) => client.map_err(outage),
            Err(_) => Err(Outage { may_have_run: false, ..Outage::of_silence() }),
        }
    }
}

fn conclude<T>(
    client: Object,
    answer: Result<Result<T, tokio_postgres::Error>, tokio::time::error::Elapsed>,
) -> Result<T> {
    let Ok(answer) = answer else {
        drop(Object::take(client));
        return Err(Outage::of_silence());
    };
    answer.map_err(|error| {
        let is_duplicate = error.code() == Some(&SqlState::UNIQUE_VIOLATION);
        let severity = error.as_db_error().and_then(DbError::parsed_severity);
        Outage { is_duplicate, may_have_run: severity != Some(Severity::Error), ..outage(error) }
    })
}

fn roots(file: Option<PathBuf>) -> anyhow::Result<RootCertStore> {
    let certificates = match file {
        Some(path) => CertificateDer::pem_file_iter(&path)
            .and_then(Iterator::collect)
            .with_context(|| format!("cannot read the certificates in {path:?}"))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Ok(roots)
}

fn outage(error: impl std::error::Error + Send + Sync + 'static) -> Outage {
    Outage::of_database(format!("{:#}", anyhow::Error::from(error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_libpq_reads_it() {
        let verifies = |url: &str| parse_url(url).map(|it| it.verifies);
        assert_eq!(verifies("postgres://u:p%40ss@db.example.com/x"), Some(false));
        assert_eq!(verifies(" postgresql://db.example.com/x?sslmode=require\n"), Some(false));
        assert_eq!(verifies("postgres://db.example.com/x?sslmode=verify-full"), Some(true));
        assert_eq!(verifies("postgres://db.example.com/x?sslrootcert=system"), Some(true));
        assert_eq!(verifies("postgres:///x?host=/run/postgresql"), Some(false));
        let checked = parse_url("postgres://db.example.com/x?sslrootcert=/ca.pem").unwrap();
        assert_eq!(checked.config.get_ssl_mode(), tokio_postgres::config::SslMode::Require);
        for bad in ["db.example.com", "mysql://db/x", "postgres://u:p@ss@db/x", "postgres://db?a=b"]
        {
            assert_eq!(verifies(bad), None, "{bad}");
        }
    }
}
