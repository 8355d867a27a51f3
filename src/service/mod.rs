//! What every API is built on.
//!
//! An API reaches the engine only through a [`Call`], which it gets only from [`Service::call`].
//! So no call goes unaudited or uncounted, and none fails to report a crash.

mod activity;
mod admin;
mod audit;
mod call;
mod cluster;
mod doctor;
mod downloads;
mod files;
mod images;
mod jobs;
mod listener;
mod metrics;
mod pictures;
mod previews;
mod sandboxes;
mod secrets;
mod sign_in;
mod snapshots;
mod templates;
mod tokens;
mod transfers;
mod volumes;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use crate::engine::{Engine, PortReservation, Totals};
use crate::util::tickets::Tickets;
use audit::AuditLog;
use downloads::Downloads;
use listener::Listener;
use metrics::Metrics;
use pictures::Pictures;
use previews::LinkKey;
use tokens::Tokens;

pub use crate::engine::{
    Access, Grant, MAX_SECRET_BYTES, Mount, MountSource, NewMount, NewSecret, Ownership,
    PortConnection, SecretInfo, SecretVersion, Share, Shares, VolumeEntry, VolumeFiles, VolumeInfo,
};
pub use crate::engine::{
    Action, BuildEvent, BuildPhase, Launch, Observer, Template, TemplateBase, TemplateFiles,
    TemplateRecipe, TemplateStep, check_template_word, placeholder,
};
pub use crate::engine::{Batch, Expiry, Follower, LogKind, Record, Suspension};
pub use crate::engine::{
    Build, BuildReport, Code, Description, EndReason, Error, Filter, ImageInfo, ImportOptions,
    Input, Lease, MAX_COUNT, MIN_RESOURCES, NO_LIFETIME, NetworkRequest, NewSandbox, NewSnapshot,
    NoticeReader, Notices, Owner, Progress, Prune, Pruned, Result, Run, RunOptions, SnapshotInfo,
    State, TransferReport, Update, Upload, UploadKind,
};
pub use crate::engine::{
    BuildLog, Entry, Event, EventType, Glance, History, JobEntry, Overview, Sampler, Search, Sort,
    StreamItem, Subscription,
};
pub use crate::engine::{
    Creation, Destination, DrainReport, HostInfo, HostState, Incoming, Outgoing, Route, Stream,
};
pub use activity::Watched;
pub use admin::TokenInfo;
pub use call::{Call, Caller, Reply};
pub use cluster::{Protocol, cut_off};
pub use doctor::Check;
pub use downloads::Download;
pub use images::ImageSource;
pub use listener::{HttpAccess, HttpAddress};
pub use previews::{Credentials, PASS_PARAMETER, PASS_SECONDS, PreviewRefusal};
pub use sign_in::ConsoleLink;
pub use tokens::{Bearer, Scope};
pub use volumes::VolumeName;

pub struct Settings {
    pub downloads: PathBuf,
    pub audit_log: PathBuf,
    /// The file with the key that signs links to previews.
    pub link_key: PathBuf,
}

pub struct Service {
    engine: Arc<Engine>,
    tokens: Tokens,
    downloads: Arc<Downloads>,
    pictures: Pictures,
    audit: Arc<AuditLog>,
    metrics: Metrics,
    listener: Listener,
    link_key: LinkKey,
    /// The session keys that links to the console stand for.
    links: Tickets<String>,
}

impl Service {
    pub fn open(engine: Arc<Engine>, settings: Settings) -> anyhow::Result<Arc<Self>> {
        let downloads = Arc::new(Downloads::open(settings.downloads, &engine)?);
        tokio::spawn(downloads.clone().expire());
        let audit = Arc::new(AuditLog::new(settings.audit_log));
        secrets::audit_uses(&engine, audit.clone());
        Ok(Arc::new(Self {
            tokens: Tokens::load(&engine)?,
            downloads,
            pictures: Pictures::default(),
            audit,
            metrics: Metrics::new(),
            listener: Listener::default(),
            link_key: LinkKey::new(settings.link_key, &engine),
            links: Tickets::new(sign_in::LINK_LIFETIME),
            engine,
        }))
    }

    /// The holder of the token with this secret.
    pub async fn authenticate(&self, secret: &str) -> Option<Bearer> {
        self.tokens.with_secret(secret).await
    }

    /// The holder of the token that has issued this [`Bearer::sandbox_token`].
    pub async fn authenticate_for(&self, scope: Scope, id: &str, token: &str) -> Option<Bearer> {
        let (name, signature) = token.rsplit_once('.')?;
        self.verify_signature(name, &scope.signed_text(id), signature).await
    }

    /// The holders of all tokens, for checking a signature that names none.
    pub async fn bearers(&self) -> Vec<Bearer> {
        self.tokens.all().await.iter().map(Bearer::of).collect()
    }

    /// The holder of the token with this name, if they have signed `text`.
    pub async fn verify_signature(
        &self,
        name: &str,
        text: &str,
        signature: &str,
    ) -> Option<Bearer> {
        self.tokens.named(name).await.filter(|bearer| bearer.has_signed(text, signature))
    }

    /// The ids of each owner's sandboxes, for finding out which of them a signature is for.
    pub async fn sandbox_ids(&self, owners: &[Owner]) -> Result<Vec<Vec<String>>> {
        let Some(cluster) = self.engine.cluster() else {
            let all = |owner| self.engine.sandboxes.matching(owner, &Filter::default());
            return Ok(owners
                .iter()
                .map(|it| all(it).iter().map(|it| it.id.clone()).collect())
                .collect());
        };
        let mut by_owner = HashMap::<_, Vec<_>>::new();
        for (owner, id) in cluster.all_ids().await? {
            by_owner.entry(owner).or_default().push(id);
        }
        Ok(owners.iter().map(|it| by_owner.remove(&it.to_string()).unwrap_or_default()).collect())
    }

    /// For a call that another host has let in.
    pub async fn bearer_named(&self, name: &str) -> Option<Bearer> {
        self.tokens.named(name).await
    }

    /// The host's folders that the operator has shared with this owner.
    pub fn shares_of(&self, owner: &Owner) -> Shares {
        self.engine.shares_of(owner)
    }

    /// In the OpenMetrics text format.
    pub fn metrics(&self) -> Result<String> {
        self.metrics.encode(Totals::of(&self.engine)?)
    }

    /// Keeps sandboxes from connecting to a port on which an API listens.
    pub fn reserve_port(&self, port: u16) -> PortReservation {
        self.engine.network.reserve(port)
    }
}
