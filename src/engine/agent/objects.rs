//! What a program keeps in a sandbox between its calls: processes, contexts and watchers.

use super::files::check_path;
use super::follower::{Follower, LogKind};
use crate::engine::capacity::limits;
use crate::engine::{Lease, Result};
use crate::wire::{AgentRequest, ContextInfo, NewWatcher, Process};

impl Lease {
    pub async fn processes(&self) -> Result<Vec<Process>> {
        self.agent()?.ask(&AgentRequest::Processes).await
    }

    pub async fn contexts(&self) -> Result<Vec<ContextInfo>> {
        self.agent()?.ask(&AgentRequest::Contexts).await
    }

    pub async fn close_context(&self, id: String) -> Result<()> {
        limits::check_path("the context's id", &id)?;
        self.agent()?.ask(&AgentRequest::CloseContext { id }).await
    }

    /// The watcher outlives its follower.
    pub async fn watch(&self, watcher: NewWatcher) -> Result<Follower> {
        check_path("path", &watcher.path)?;
        let id = watcher.id.clone();
        self.agent()?.ask::<()>(&self.as_caller(AgentRequest::Watch(watcher))).await?;
        Ok(self.follow(id, LogKind::Watcher))
    }

    pub async fn unwatch(&self, id: String) -> Result<()> {
        limits::check_path("the watcher's id", &id)?;
        self.agent()?.ask(&AgentRequest::Unwatch { id }).await
    }
}
