//! The routes about templates. A template's id is its name.
//!
//! | File | Job |
//! |---|---|
//! | `builds` | Asking for a build, starting it and following it |
//! | `record` | What is remembered of a build, and for how long |
//! | `recipe` | Reading a build's base and steps |
//! | `uploads` | The files that its steps copy |
//! | `tags`, `listing` | Managing and describing what has been built |

mod builds;
mod listing;
mod recipe;
mod record;
mod tags;
mod uploads;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{delete, get, post};

use super::Routes;
use super::client::Client;
use super::error::Result;
use crate::service::{self, Call, Code, Error, NewSandbox, Template, check_template_word};
use crate::wire::Identity;

pub use record::Builds;

/// These stand for the default image, unless the owner has built a template of that name.
const BUILT_IN: [&str; 2] = ["base", "code-interpreter-v1"];
const DEFAULT_TAG: &str = "default";
const MAX_TAGS: usize = 100;

pub fn routes() -> Routes {
    Routes::new()
        .route("/default-templates", get(listing::built_in))
        .route("/templates", get(listing::all))
        .route("/templates/aliases/{name}", get(listing::alias))
        .route("/templates/tags", post(tags::assign).delete(tags::remove))
        .route("/templates/{id}", delete(remove).get(listing::with_builds))
        .route("/templates/{id}/builds", get(listing::builds))
        .route("/templates/{id}/builds/{build}/logs", get(builds::logs))
        .route("/templates/{id}/builds/{build}/status", get(builds::status))
        .route("/templates/{id}/files/{hash}", get(uploads::link).put(uploads::receive))
        .route("/templates/{id}/tags", get(tags::list))
        .route("/v2/templates", get(listing::page))
        .route("/v2/templates/{id}", get(listing::one))
        .route("/v2/templates/{id}/builds/{build}", post(builds::start))
        .route("/v3/templates", post(builds::request))
}

/// What a sandbox of this template starts from. It may also be the name of an image or a snapshot.
pub async fn resolve(call: &Call, template: &str) -> service::Result<NewSandbox> {
    let mut new = NewSandbox::default();
    if let Some(built) = find(call, template).await? {
        new = call.template_source(&built).await?;
    } else if is_built_in(template) {
        new.identity = Identity { user: call.default_template_user().await?, workdir: None };
    } else if call.all_snapshots().await?.iter().any(|it| it.is_called(template)) {
        new.from_snapshot = Some(template.into());
    } else if call.list_images()?.iter().any(|image| image.name == template) {
        new.image = Some(template.into());
    } else {
        return Err(not_found(template));
    }
    Ok(NewSandbox { template: Some(template.into()), ..new })
}

/// By `NAME`, `NAME:TAG` or `NAME:BUILD`.
async fn find(call: &Call, reference: &str) -> service::Result<Option<Template>> {
    let (name, tag) = split(reference);
    match (call.template(&name, tag.as_deref().unwrap_or(DEFAULT_TAG))?, tag) {
        (None, Some(build)) => {
            Ok(call.templates(Some(&name)).await?.into_iter().find(|it| it.launch.build == build))
        }
        (found, _) => Ok(found),
    }
}

/// Every tag of a template that exists.
async fn tags_of(call: &Call, name: &str) -> service::Result<Vec<Template>> {
    let tags = call.templates(Some(&name.to_lowercase())).await?;
    if tags.is_empty() { Err(not_found(name)) } else { Ok(tags) }
}

fn is_built_in(reference: &str) -> bool {
    let (name, tag) = split(reference);
    BUILT_IN.contains(&&*name) && tag.is_none_or(|tag| tag == DEFAULT_TAG)
}

/// The name and the tag. Case does not count.
fn split(reference: &str) -> (String, Option<String>) {
    let (name, tag) = reference.split_once(':').map_or((reference, None), |it| (it.0, Some(it.1)));
    (name.to_lowercase(), tag.map(str::to_lowercase))
}

fn checked_tags(tags: impl IntoIterator<Item = String>) -> service::Result<Vec<String>> {
    let tags: std::collections::BTreeSet<_> =
        tags.into_iter().map(|it| it.to_lowercase()).collect();
    if tags.len() > MAX_TAGS {
        let most = format!("a request may name {MAX_TAGS} tags; name fewer");
        return Err(Code::LimitExceeded.because(most));
    }
    tags.into_iter().map(|tag| check_template_word("tag", &tag).map(|()| tag)).collect()
}

fn not_found(template: &str) -> Error {
    Code::NotFound.because(format!(
        "template '{template:.250}' not found; build it, or check its name and tag"
    ))
}

/// The SDKs delete snapshots this way too.
async fn remove(client: Client, Path(id): Path<String>) -> Result<StatusCode> {
    let remove = async move |call: Call| match call.templates(Some(&id.to_lowercase())).await? {
        tags if !tags.is_empty()
            && call.all_snapshots().await?.iter().any(|it| it.is_called(&id)) =>
        {
            Err(Code::Conflict.because(
                "a template and a snapshot both have that name; remove the template's tags, or \
                 delete the snapshot with deleteSnapshot",
            ))
        }
        tags if !tags.is_empty() => call.remove_templates(tags).await,
        _ if is_built_in(&id) => {
            Err(Code::Forbidden.because("that template is built in, and cannot be deleted"))
        }
        _ => call.delete_snapshot(&id).await.map(drop),
    };
    client.call("e2b.template.delete", remove).await?;
    Ok(StatusCode::NO_CONTENT)
}
