//! The wrapper that every call goes through: it audits the call, counts it, and delivers the
//! notices of the sandbox that it worked on.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::audit::AuditEntry;
use super::{Bearer, Code, NoticeReader, Notices, Owner, Result, Service};
use crate::engine::Engine;
use crate::wire::Status;

/// Who makes a call, as the API has established it.
#[derive(Clone)]
pub struct Caller {
    pub owner: Owner,
    /// Present for every caller over HTTP. Whoever its owner is, a token alone is no admin.
    pub bearer: Option<Bearer>,
    pub reader: NoticeReader,
    pub cancel: CancellationToken,
}

/// A call in progress. Its methods are all that an API can do, and each notes what it touches.
#[derive(Clone)]
pub struct Call {
    pub owner: Owner,
    pub cancel: CancellationToken,
    pub(super) bearer: Option<Bearer>,
    pub(super) service: Arc<Service>,
    details: Arc<Mutex<CallDetails>>,
}

/// What a call has touched, for the audit log and the notices.
#[derive(Default)]
struct CallDetails {
    /// The sandbox that it works on: its id, or if there is none what the caller called it.
    target: Option<String>,
    /// The sandboxes that it has created, ended or looked up. Each gets its own audit entry.
    affected: Vec<String>,
    /// A snapshot, an image, a token or a download.
    subject: Option<String>,
    status: Option<Status>,
}

/// A call's result, with the notices that the API must pass on. An error carries them as notes.
pub struct Reply<T> {
    pub value: T,
    pub notices: Notices,
}

impl Service {
    /// `action` names the call in the audit log and the metrics, so it is never a caller's text.
    pub async fn call<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        Caller { owner, bearer, reader, cancel }: Caller,
        action: &str,
        work: impl FnOnce(Call) -> F,
    ) -> Result<Reply<T>> {
        let call = Call { owner, bearer, cancel, service: self.clone(), details: Arc::default() };
        let began = Instant::now();
        let mut result = work(call.clone()).await;
        let details = std::mem::take(&mut *call.details.lock());
        // Another host may have gone on from an earlier state by now.
        if result.is_ok() && details.target.is_some() && self.check_lease().is_err() {
            result = Err(Code::Interrupted.because(
                "the sandbox's host lost the cluster's database during the call, which has run; \
                 the next call says whether its work was kept",
            ));
        }

        let outcome = match &result {
            Ok(_) => details.status.map_or("ok", Status::name),
            Err(error) => error.code.name(),
        };
        self.record(&call.owner, action, outcome, began, &details);
        if let Some(error) = result.as_ref().err().filter(|error| error.code == Code::Internal) {
            tracing::error!(action, owner = %call.owner, "{:?}", error.message);
        }

        // Nobody reads a cancelled call's result, and a program may not read an error's words.
        let is_unread =
            call.cancel.is_cancelled() || result.is_err() && reader == NoticeReader::Tool;
        let reader = if is_unread { NoticeReader::Unconfirmed } else { reader };
        let target = details.target.and_then(|id| self.engine.sandboxes.get(&call.owner, &id));
        let notices = target.map(|sandbox| sandbox.take_notices(reader)).unwrap_or_default();
        match result {
            Ok(value) => Ok(Reply { value, notices }),
            Err(mut error) => {
                error.notes.extend(notices.notes);
                Err(error)
            }
        }
    }

    fn record(
        &self,
        owner: &Owner,
        action: &str,
        outcome: &str,
        began: Instant,
        details: &CallDetails,
    ) {
        let took = began.elapsed();
        self.metrics.count_call(action, outcome, took);
        let (sandbox, subject) = (details.target.as_deref(), details.subject.as_deref());
        let entry = AuditEntry { owner, action, sandbox, subject, outcome, took };
        if details.affected.is_empty() {
            self.audit.write(entry);
        }
        for id in &details.affected {
            self.audit.write(AuditEntry { sandbox: Some(id), ..entry });
        }
    }
}

impl Call {
    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.service.engine
    }

    /// Names the sandbox of a call that may have failed before it looked that up.
    pub fn set_intended_target(&self, id_or_name: Option<String>) {
        let mut details = self.details.lock();
        details.target = details.target.take().or(id_or_name);
    }

    pub(super) fn set_target(&self, sandbox: &str) {
        self.details.lock().target = Some(sandbox.into());
    }

    pub(super) fn add_affected<'a>(&self, sandboxes: impl IntoIterator<Item = &'a String>) {
        self.details.lock().affected.extend(sandboxes.into_iter().cloned());
    }

    pub(super) fn set_subject(&self, subject: &str) {
        self.details.lock().subject = Some(subject.into());
    }

    pub(super) fn set_status(&self, status: Status) {
        self.details.lock().status = Some(status);
    }
}
