//! Processes that are started before they are needed: a Python with the usual libraries imported,
//! and a shell.
//!
//! Neither holds anything of the user's, so both are killed silently whenever they could make a
//! difference: when the variables change, when memory runs out, and before a save.

use std::path::Path;

use super::job::Job;
use super::login::Login;
use super::session::LanguageSession;
use super::{Doubt, Jobs, login};
use crate::guest::drivers::{self, Runner};
use crate::guest::{Result, environment};
use crate::wire::Language;

impl Jobs {
    pub fn warm_python(&mut self, libraries: bool) -> Result<()> {
        let key = (Language::PYTHON, 0, None);
        let Some(Runner::Interpreter(driver)) = drivers::of(key.0) else { return Ok(()) };
        let new = LanguageSession::new(key.clone(), driver);
        self.sessions.entry(key).or_insert(new).warm_up(libraries, &self.launcher)
    }

    pub fn warm_shell(&mut self, login: Option<String>) {
        let account = login.and_then(|user| environment::account(&user).ok());
        let login = account.map(|account| Login { account, cwd: environment::workdir() });
        self.spare_shell.want(login);
    }

    /// Starts a spare shell if one is wanted.
    pub fn renew_shell(&mut self) {
        // A job may change the profiles at any moment.
        if self.spare_shell.login().is_some() && self.table.0.iter().any(Job::is_live) {
            self.spare_shell.discard();
        }
        self.spare_shell.renew(&self.launcher)
    }

    pub fn will_write(&mut self, path: &Path) {
        if self
            .spare_shell
            .login()
            .is_some_and(|it| login::may_read(path) || it.cwd.starts_with(path))
        {
            self.spare_shell.discard();
        }
    }

    /// Something may have changed the files that an interpreter has loaded.
    pub fn doubt(&mut self, doubt: Doubt) {
        self.sessions.values_mut().for_each(|session| session.doubt(doubt));
    }

    /// Kills the prestarted processes that have not been used.
    pub fn discard_prestarted(&mut self) {
        self.spare_shell.discard();
        self.sessions.values_mut().for_each(LanguageSession::discard_unused);
    }

    pub fn has_prestarted(&self) -> bool {
        self.spare_shell.exists() || self.has_unused_interpreter()
    }

    pub(super) fn has_unused_interpreter(&self) -> bool {
        self.sessions.values().any(LanguageSession::is_unused)
    }

    pub(super) fn is_warming(&self) -> bool {
        self.spare_shell.is_starting() || self.sessions.values().any(LanguageSession::is_warming_up)
    }
}
