//! Contexts: further interpreters of a language, which a caller opens and closes by name.

use super::Jobs;
use crate::guest::Result;
use crate::wire::{Context, ContextInfo, Language, RefusalKind};

const MAX_CONTEXTS: usize = 64;

/// A session's language, its user, and its context unless it is the default one.
pub type SessionKey = (Language, u32, Option<String>);

impl Jobs {
    /// The oldest first.
    pub fn contexts(&self) -> Vec<ContextInfo> {
        let open = self.sessions.iter().filter(|(_, session)| !session.is_closed);
        let mut all: Vec<_> = open
            .filter_map(|((language, _, id), session)| {
                let cwd = session.caller.workdir().display().to_string();
                Some((session.opened, ContextInfo { id: id.clone()?, language: *language, cwd }))
            })
            .collect();
        all.sort_by_key(|(opened, _)| *opened);
        all.into_iter().map(|(_, context)| context).collect()
    }

    /// Ends its interpreter and its cells.
    pub fn close_context(&mut self, id: &str) -> Result<()> {
        let mut sessions = self.sessions.iter_mut();
        let found = sessions.find(|(key, it)| key.2.as_deref() == Some(id) && !it.is_closed);
        found.ok_or_else(|| unknown(id))?.1.close(&mut self.table);
        Ok(())
    }

    pub(super) fn check_context(&self, key: &SessionKey, context: &Context) -> Result<()> {
        match self.sessions.get(key) {
            Some(session) if !session.is_closed => Ok(()),
            None if context.is_new && self.contexts().len() < MAX_CONTEXTS => Ok(()),
            None if context.is_new => Err(RefusalKind::Limit
                .because(format!("a sandbox may have {MAX_CONTEXTS} contexts; remove one first"))),
            _ => Err(unknown(&context.id)),
        }
    }
}

fn unknown(id: &str) -> crate::wire::Refusal {
    RefusalKind::NotFound.because(format!("the sandbox has no context {id:.100}"))
}
