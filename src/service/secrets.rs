//! Calls on an owner's secrets. None returns a value.

use std::sync::Arc;
use std::time::Duration;

use super::audit::{AuditEntry, AuditLog};
use super::{Call, EventType, NewSecret, Result, SecretInfo, SecretVersion};
use crate::engine::{Engine, SecretUse};

impl Call {
    pub async fn set_secret(&self, new: NewSecret) -> Result<SecretInfo> {
        let secret = self.engine().set_secret(&self.owner, new).await?;
        // Not before, since a slip may have put the value where the name goes.
        self.set_subject(&secret.name);
        self.publish(EventType::Secret, "set", &secret.name);
        Ok(secret)
    }

    pub async fn add_secret_version(&self, new: SecretVersion) -> Result<SecretInfo> {
        let secret = self.engine().add_secret_version(&self.owner, new).await?;
        self.publish(EventType::Secret, "set", &secret.name);
        self.set_subject(&secret.name);
        Ok(secret)
    }

    pub fn list_secrets(&self) -> Vec<SecretInfo> {
        self.engine().list_secrets(&self.owner)
    }

    pub async fn remove_secret(&self, name: String) -> Result<()> {
        self.engine().remove_secret(&self.owner, name.clone()).await?;
        self.set_subject(&name);
        self.publish(EventType::Secret, "destroy", &name);
        Ok(())
    }
}

pub(super) fn audit_uses(engine: &Engine, audit: Arc<AuditLog>) {
    engine.network.secrets.audit_with(move |SecretUse { secret, sandbox, host }| {
        let Ok(owner) = &secret.owner.parse() else { return };
        let subject = format!("{} {host}", secret.name);
        let (sandbox, subject, took) = (Some(sandbox), Some(&*subject), Duration::ZERO);
        audit.write(AuditEntry {
            owner,
            action: "secret use",
            sandbox,
            subject,
            outcome: "ok",
            took,
        });
    });
}
