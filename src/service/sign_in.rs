//! Signing in to the console, by a link or by a token.
//!
//! Either gives a *session key*, `TOKEN.ROLE.EXPIRES.SIGNATURE`. The token of that name has signed
//! it, so it is stored nowhere, outlives a restart of the daemon, and ends with that token.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Bearer, Call, Error, Result, Service};

pub(super) const LINK_LIFETIME: Duration = Duration::from_secs(600);
const SESSION_SECONDS: i64 = 7 * 24 * 3600;
const ADMIN: &str = "admin";

#[derive(Serialize, Deserialize)]
pub struct ConsoleLink {
    /// Its code is in the fragment, which reaches no server's log.
    pub url: String,
    pub was_off: bool,
}

impl Call {
    /// Turns HTTP on if it is off. Only by such a link does an administrator come in as one.
    pub async fn console_link(&self) -> Result<ConsoleLink> {
        let access = self.http_access().await?;
        let bearer = self.service.authenticate(&access.secret).await;
        let mut bearer = bearer.ok_or_else(|| Error::internal("the user's token has gone"))?;
        bearer.is_admin = self.is_admin();
        let code = self.service.links.issue(
            &bearer.name,
            &self.service.code_prefix(),
            bearer.new_session(),
        );
        let url = format!("{}/console/#code={code}", access.address.base);
        Ok(ConsoleLink { url, was_off: access.was_off })
    }
}

impl Bearer {
    pub fn new_session(&self) -> String {
        let role = if self.is_admin { ADMIN } else { "owner" };
        let claims = format!("{role}.{}", Timestamp::now().as_second() + SESSION_SECONDS);
        format!("{}.{claims}.{}", self.name, self.sign(&signed_text(&claims)))
    }
}

impl Service {
    /// The session key that a link's code stands for, the first time that it is asked for.
    pub fn redeem_link(&self, code: &str) -> Option<String> {
        self.links.redeem(code)
    }

    pub async fn authenticate_session(&self, key: &str) -> Option<Bearer> {
        let [signature, expires, role, name] = key.rsplitn(4, '.').collect::<Vec<_>>()[..] else {
            return None;
        };
        expires.parse::<i64>().ok().filter(|&end| end > Timestamp::now().as_second())?;
        let text = signed_text(&format!("{role}.{expires}"));
        let mut bearer = self.verify_signature(name, &text, signature).await?;
        bearer.is_admin = role == ADMIN;
        Some(bearer)
    }
}

fn signed_text(claims: &str) -> String {
    format!("console session {claims}")
}
