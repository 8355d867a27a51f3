//! Secrets that a guest can use and cannot read.
//!
//! The guest has only a placeholder. On a connection to one of a secret's hosts, the gateway ends
//! the guest's TLS, puts the value into each request's headers, and masks it in the replies.
//!
//! | File | Job |
//! |---|---|
//! | `intercept` | Taking over a connection |
//! | `exchange` | One request and its reply |
//! | `injection` | Headers that a sandbox's requests get unasked |
//! | `mask` | Hiding values in a stream |
//! | `websocket` | The same in a WebSocket's messages |

mod exchange;
mod injection;
pub(super) mod intercept;
mod mask;
mod websocket;

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::Rule;
use super::proxy::HTTP_PORT;
use crate::util::authority::Authority;

pub use injection::Injection;

const HTTPS_PORT: u16 = 443;
/// How many earlier values are still masked: of one secret, and of all of an owner's.
const MAX_RETIRED: usize = 4;
const MAX_RETIRED_OF_OWNER: usize = 256;

/// Each has a file of its own, so that removing it leaves no copy in a database's free pages.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    pub owner: String,
    pub name: String,
    /// Without any, it goes only where a sandbox's injected headers send it.
    pub hosts: Vec<Rule>,
    pub allow_http: bool,
    pub updated_at: Timestamp,
    pub value: String,
    #[serde(default)]
    pub history: History,
}

/// What a secret keeps when its value is replaced.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub created_at: Option<Timestamp>,
    pub replacements: u64,
    pub metadata: BTreeMap<String, String>,
}

/// A value has been put into a request.
pub struct Use<'a> {
    pub secret: &'a Secret,
    pub sandbox: &'a str,
    pub host: &'a str,
}

type Auditor = Box<dyn Fn(Use) + Send + Sync>;

#[derive(Default)]
pub struct Secrets {
    folder: PathBuf,
    by_owner: RwLock<HashMap<String, BTreeMap<String, Arc<Secret>>>>,
    /// By owner, the newest first. They are only in memory, so that no file has a removed value.
    retired: RwLock<HashMap<String, Vec<Arc<Secret>>>>,
    /// Also locked while a secret's file is changed.
    authority: Mutex<Option<Arc<Authority>>>,
    auditor: OnceLock<Auditor>,
}

/// What the guest has in place of a value. It is no secret itself, since only the gateway of a
/// sandbox that was given the secret replaces it.
pub fn placeholder(name: &str) -> String {
    format!("cryobox-secret-{name}-placeholder")
}

impl Secret {
    /// A rule with no port means that of HTTPS, or of HTTP.
    fn covers(&self, to: SocketAddr, name: Option<&String>, is_tls: bool) -> bool {
        let usual = if is_tls { HTTPS_PORT } else { HTTP_PORT };
        let covers = |rule: &Rule| rule.covers(to, name) && (rule.has_port() || to.port() == usual);
        (is_tls || self.allow_http) && self.hosts.iter().any(covers)
    }

    fn may_use_port(&self, port: u16) -> bool {
        let covers =
            |rule: &Rule| rule.covers_port(port) && (rule.has_port() || port == HTTPS_PORT);
        self.hosts.iter().any(covers)
    }
}

/// The methods that can fail block.
impl Secrets {
    pub fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder)?;
        let secrets = Self { folder, ..Self::default() };
        for entry in fs::read_dir(&secrets.folder)? {
            let path = entry?.path();
            match path.extension().and_then(|it| it.to_str()) {
                // The error would quote the file.
                Some("json") => secrets.insert(
                    serde_json::from_slice(&fs::read(&path)?)
                        .ok()
                        .with_context(|| format!("{path:?} is damaged; remove it"))?,
                ),
                Some("pem") => {}
                _ => fs::remove_file(path)?,
            }
        }
        Ok(secrets)
    }

    pub fn audit_with(&self, auditor: impl Fn(Use) + Send + Sync + 'static) {
        let _ = self.auditor.set(Box::new(auditor));
    }

    pub fn get(&self, owner: &str, name: &str) -> Option<Arc<Secret>> {
        self.by_owner.read().get(owner)?.get(name).cloned()
    }

    pub fn owned_by(&self, owner: &str) -> Vec<Arc<Secret>> {
        self.by_owner.read().get(owner).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(super) fn retired(&self, owner: &str, names: &[String]) -> Vec<Arc<Secret>> {
        let retired = self.retired.read();
        let owned = retired.get(owner).into_iter().flatten();
        owned.filter(|secret| names.contains(&secret.name)).cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Secret>> {
        self.by_owner.read().values().flat_map(BTreeMap::values).cloned().collect()
    }

    pub fn count(&self) -> usize {
        self.by_owner.read().values().map(BTreeMap::len).sum()
    }

    pub fn set(&self, secret: Secret) -> Result<()> {
        let (_alone, mut draft) =
            (self.authority.lock(), tempfile::NamedTempFile::new_in(&self.folder)?);
        draft.write_all(&serde_json::to_vec(&secret)?)?;
        draft.as_file().sync_all()?;
        draft.persist(self.path(&secret.owner, &secret.name))?;
        if let Some(old) =
            self.get(&secret.owner, &secret.name).filter(|it| it.value != secret.value)
        {
            self.retire(old);
        }
        self.insert(secret);
        Ok(File::open(&self.folder)?.sync_all()?)
    }

    /// Returns whether there was one.
    pub fn remove(&self, owner: &str, name: &str) -> Result<bool> {
        let _alone = self.authority.lock();
        let Some(old) = self.get(owner, name) else { return Ok(false) };
        fs::remove_file(self.path(owner, name))?;
        self.retire(old);
        self.by_owner.write().get_mut(owner).map(|secrets| secrets.remove(name));
        Ok(File::open(&self.folder)?.sync_all().map(|()| true)?)
    }

    /// It signs for the secrets' hosts, and only guests trust it.
    pub fn authority(&self) -> Result<Arc<Authority>> {
        let mut slot = self.authority.lock();
        if let Some(authority) = &*slot {
            return Ok(authority.clone());
        }
        Ok(slot.insert(self.open_authority()?.into()).clone())
    }

    /// Makes its file if there is none.
    pub fn open_authority(&self) -> Result<Authority> {
        Authority::open(&self.authority_path(), "cryobox gateway")
    }

    pub fn authority_path(&self) -> PathBuf {
        self.folder.join("authority.pem")
    }

    fn retire(&self, old: Arc<Secret>) {
        let (mut retired, mut versions) = (self.retired.write(), 0);
        let owned = retired.entry(old.owner.clone()).or_default();
        owned.insert(0, old.clone());
        owned.retain(|it| {
            versions += usize::from(it.name == old.name);
            it.name != old.name || versions <= MAX_RETIRED
        });
        owned.truncate(MAX_RETIRED_OF_OWNER);
    }

    fn insert(&self, secret: Secret) {
        let mut by_owner = self.by_owner.write();
        by_owner
            .entry(secret.owner.clone())
            .or_default()
            .insert(secret.name.clone(), secret.into());
    }

    fn path(&self, owner: &str, name: &str) -> PathBuf {
        self.folder.join(format!("{}.json", blake3::hash(format!("{owner} {name}").as_bytes())))
    }
}
