//! Calls on what owners share: tokens, the host and the daemon itself.
use std::time::Instant;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::audit::AuditEntry;
use super::metrics::CallTimes;
use super::{Call, Check, Code, Filter, Owner, Prune, Pruned, Result, doctor, tokens};
use crate::engine::{HostUsage, Token, blocking};

#[derive(Serialize, Deserialize)]
pub struct TokenInfo {
    pub name: String,
    pub created_at: Timestamp,
    pub sandboxes: usize,
    pub snapshots: usize,
    /// Present only when the token is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

impl Call {
    pub fn is_admin(&self) -> bool {
        self.bearer.as_ref().is_none_or(|bearer| bearer.is_admin)
            && [0, nix::unistd::geteuid().as_raw()].map(Owner::Uid).contains(&self.owner)
    }

    /// `action` completes "only root and the daemon's own user may".
    pub fn require_admin(&self, action: &str) -> Result<()> {
        if self.is_admin() {
            return Ok(());
        }
        Err(Code::Forbidden
            .because(format!("only root and the daemon's own user may {action}; use sudo")))
    }

    pub async fn create_token(&self, name: String, replace: bool) -> Result<TokenInfo> {
        self.set_subject(&name);
        self.require_admin("make tokens")?;
        let (token, secret) = self.service.tokens.create(name, replace).await?;
        Ok(TokenInfo { secret: Some(secret), ..self.describe_token(&token) })
    }

    pub async fn list_tokens(&self) -> Result<Vec<TokenInfo>> {
        self.require_admin("list tokens")?;
        Ok(self.service.tokens.all().await.iter().map(|it| self.describe_token(it)).collect())
    }

    /// Unless `kill` is set, what it owns stays. A user's token owns nothing, and they may remove
    /// it themselves. With `kill`, a token that has gone counts for as long as it owns anything.
    pub async fn remove_token(&self, name: String, kill: bool) -> Result<TokenInfo> {
        self.set_subject(&name);
        if tokens::user_of(&name).map(Owner::Uid).as_ref() != Some(&self.owner) {
            self.require_admin("revoke tokens")?;
        }
        let owner = Owner::Token(name.clone());
        let token = match self.service.tokens.remove(name.clone()).await {
            Err(gone) if kill && gone.code == Code::NotFound && self.owns_anything(&owner) => {
                Token {
                    name,
                    hash: String::new(),
                    key: String::new(),
                    created_at: Timestamp::now(),
                }
            }
            removed => removed?,
        };
        if kill {
            self.remove_all_of(owner).await.map_err(|error| {
                error.halfway("the token is revoked, but still owns something, so run this again")
            })?;
        }
        Ok(self.describe_token(&token))
    }

    pub async fn prune(&self, prune: Prune) -> Result<Vec<Pruned>> {
        if prune.all_owners {
            self.require_admin("prune what others own")?;
        }
        let pruned = prune.run(self.engine(), &self.owner).await?;
        self.add_affected(pruned.iter().filter(|_| !prune.dry_run).map(|it| &it.id));
        Ok(pruned)
    }

    pub async fn host_usage(&self) -> Result<(HostUsage, Vec<CallTimes>)> {
        self.require_admin("see the host")?;
        let engine = self.engine().clone();
        Ok((blocking(move || HostUsage::of(&engine)).await?, self.service.metrics.call_times()))
    }

    pub async fn doctor(&self) -> Vec<Check> {
        doctor::run(self.engine(), &self.owner).await
    }

    pub async fn verify(&self) -> Result<Check> {
        self.require_admin("verify the checkpoints")?;
        Ok(doctor::verify(self.engine(), self.cancel.clone()).await)
    }

    /// Calls `stop_listening`, and then hibernates every sandbox.
    pub async fn stop(&self, stop_listening: impl FnOnce()) -> Result<()> {
        self.require_admin("stop the daemon")?;
        stop_listening();
        self.engine().close().await
    }

    fn owns_anything(&self, owner: &Owner) -> bool {
        let engine = self.engine();
        self.count_sandboxes(owner) + engine.snapshots.count_of(owner) > 0
            || !self.volumes_of(owner).is_empty()
            || !engine.list_secrets(owner).is_empty()
            || engine.images.list(owner).is_ok_and(|all| all.iter().any(|it| !it.shared))
    }

    fn count_sandboxes(&self, owner: &Owner) -> usize {
        let elsewhere = self.engine().cluster().map_or(0, |it| it.usage_elsewhere(owner).sandboxes);
        self.engine().sandboxes.count_of(owner) + elsewhere
    }

    /// Each sandbox's end is audited under its own owner.
    async fn remove_all_of(&self, owner: Owner) -> Result<()> {
        let (engine, began) = (self.engine(), Instant::now());
        for id in self.kill_all_of(&owner, &Filter::default(), "its token was removed").await? {
            self.service.audit.write(AuditEntry {
                owner: &owner,
                action: "token rm",
                sandbox: Some(&id),
                subject: None,
                outcome: "ok",
                took: began.elapsed(),
            });
        }
        engine.snapshots.delete_all_of(&owner).await?;
        engine.images.remove_all_of(&owner).await?;
        for volume in self.volumes_of(&owner) {
            self.remove_volume_of(&owner, &volume.name).await?;
        }
        for secret in engine.list_secrets(&owner) {
            engine.remove_secret(&owner, secret.name).await?;
        }
        let downloads = self.service.downloads.clone();
        blocking(move || {
            downloads.remove_all_of(&owner);
            Ok(())
        })
        .await
    }

    fn describe_token(&self, Token { name, created_at, .. }: &Token) -> TokenInfo {
        let owner = Owner::Token(name.clone());
        TokenInfo {
            name: name.clone(),
            created_at: *created_at,
            sandboxes: self.count_sandboxes(&owner),
            snapshots: self.engine().snapshots.count_of(&owner),
            secret: None,
        }
    }
}
