//! The routes about templates.

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::delete;

use super::Routes;
use super::client::Client;
use super::error::Result;
use crate::service::{self, Call, Code, NewSandbox};
use crate::wire::Identity;

/// These two stand for the default image.
const BUILT_IN: [&str; 2] = ["base", "code-interpreter-v1"];
const DEFAULT_USER: &str = "user";

pub fn routes() -> Routes {
    Router::new().route("/templates/{id}", delete(remove))
}

/// What a sandbox of this template starts from. It may also be the name of an image or a snapshot.
pub async fn resolve(call: &Call, template: &str) -> service::Result<NewSandbox> {
    let new = NewSandbox { template: Some(template.into()), ..NewSandbox::default() };
    if BUILT_IN.contains(&template) {
        let identity = Identity { user: Some(DEFAULT_USER.into()), workdir: None };
        return Ok(NewSandbox { identity, ..new });
    }
    if call.all_snapshots().iter().any(|it| it.is_called(template)) {
        return Ok(NewSandbox { from_snapshot: Some(template.into()), ..new });
    }
    if call.list_images()?.iter().any(|image| image.name == template) {
        return Ok(NewSandbox { image: Some(template.into()), ..new });
    }
    Err(Code::NotFound.because(format!("template '{template:.200}' not found")))
}

async fn remove(client: Client, Path(id): Path<String>) -> Result<StatusCode> {
    client.call("e2b.snapshot.delete", async move |call| call.delete_snapshot(&id).await).await?;
    Ok(StatusCode::NO_CONTENT)
}
