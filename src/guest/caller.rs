//! The user and the working folder that a request is served with.
//!
//! The guest agent takes on a user's ids in one thread alone, so that the kernel checks what that
//! thread opens, and what it makes or starts is the user's.

use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::{fs, io};

use rustix::thread::{
    CapabilitySets, Gid, Uid, capabilities, set_capabilities, set_thread_groups,
    set_thread_res_gid, set_thread_res_uid,
};

use super::{Result, environment, refuse};
use crate::wire::{
    Account, AgentRequest, Edit, FileOperation, Identity, JobKind, LineRange, NewJob, NewWatcher,
    Source, Target,
};

#[derive(Clone)]
pub struct Caller {
    pub account: Account,
    /// Unless it is the image's.
    workdir: Option<PathBuf>,
    /// It has the user's ids, and root's capabilities.
    is_privileged: bool,
}

impl Caller {
    pub fn root() -> Self {
        Self::of_account(environment::root().clone())
    }

    pub fn of_account(account: Account) -> Self {
        Self { account, workdir: None, is_privileged: false }
    }

    /// Takes the identity off a request, whose paths then no longer depend on it.
    pub fn of(request: AgentRequest) -> Result<(Self, AgentRequest)> {
        if let AgentRequest::Privileged(request) = request {
            let (caller, request) = Self::of(*request)?;
            return Ok((Self { is_privileged: true, ..caller }, request));
        }
        let AgentRequest::As(Identity { user, workdir }, mut request) = request else {
            return Ok((Self::root(), request));
        };
        let account = user.map_or(Ok(Self::root().account), |it| environment::account(&it))?;
        let workdir = workdir.as_deref().map(environment::resolve);
        if let Some(folder) = &workdir {
            if !folder.is_dir() {
                fs::create_dir_all(folder)
                    .and_then(|()| chown(folder, Some(account.uid), Some(account.gid)))
                    .map_err(|error| refuse(format_args!("make the workdir {folder:?}"), error))?;
            }
            for path in paths_of(&mut request) {
                let slash = if path.ends_with('/') { "/" } else { "" };
                let absolute = Account::resolve(&folder.to_string_lossy(), path);
                *path = format!("{}{slash}", absolute.display());
            }
        }
        Ok((Self { account, workdir, is_privileged: false }, *request))
    }

    /// Whether what was started in advance suits it.
    pub fn is_default(&self) -> bool {
        self.account.is_root() && self.workdir.is_none()
    }

    pub fn workdir(&self) -> PathBuf {
        self.workdir.clone().unwrap_or_else(environment::workdir)
    }

    /// Runs `work` with the user's ids.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        if self.account.is_root() {
            return Ok(work());
        }
        let _back_to_root = BackToRoot;
        let Account { uid, gid, groups, .. } = &self.account;
        let (uid, gid) = (Uid::from_raw(*uid), Gid::from_raw(*gid));
        set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        set_thread_res_gid(gid, gid, Gid::ROOT)?;
        // The saved id is the way back. An exec replaces it, and so drops every capability.
        set_thread_res_uid(uid, uid, Uid::ROOT)?;
        if self.is_privileged {
            let sets = capabilities(None)?;
            set_capabilities(None, CapabilitySets { effective: sets.permitted, ..sets })?;
        }
        Ok(work())
    }

    /// The same for work that may refuse.
    pub fn serve<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.during(work).map_err(|error| refuse("act as that user", error))?
    }
}

/// Runs `work` as root, in a thread that may be acting as a user.
pub fn as_root<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let user = rustix::process::geteuid();
    set_thread_res_uid(None, Uid::ROOT, None)?;
    let result = work();
    set_thread_res_uid(None, user, None)?;
    result
}

struct BackToRoot;

impl Drop for BackToRoot {
    fn drop(&mut self) {
        let _ = set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT);
        let _ = set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT);
        let _ = set_thread_groups(&[]);
    }
}

fn paths_of(request: &mut AgentRequest) -> Vec<&mut String> {
    match request {
        AgentRequest::Run { job: NewJob { work: JobKind::Command(command), .. }, .. } => {
            vec![command.cwd.get_or_insert_default()]
        }
        AgentRequest::Operate { path, operation: FileOperation::Move { to } } => vec![path, to],
        AgentRequest::ReadLines(LineRange { path, .. })
        | AgentRequest::Edit(Edit { path, .. })
        | AgentRequest::List { path, .. }
        | AgentRequest::Operate { path, .. }
        | AgentRequest::Watch(NewWatcher { path, .. })
        | AgentRequest::Put {
            target: Target::File { path, .. } | Target::Folder { path } | Target::Baseline { path },
            ..
        }
        | AgentRequest::Get { source: Source::Path(path) | Source::Changes(path) } => vec![path],
        _ => Vec::new(),
    }
}
