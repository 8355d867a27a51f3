//! The tool that lists images.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Effect, Tool, ToolCall};
use crate::service::Result;

#[derive(Deserialize, JsonSchema)]
pub struct ListImages {}

#[derive(Serialize, JsonSchema)]
pub struct Images {
    /// The images that are installed on this host.
    images: Vec<Image>,
}

#[derive(Serialize, JsonSchema)]
struct Image {
    /// What createSandbox takes as image.
    name: String,
    /// Whether it is used when no image is named.
    default: bool,
    /// What runCode can run in it.
    languages: Vec<String>,
    /// Each language's version, where it could be found.
    versions: BTreeMap<String, String>,
}

impl Tool for ListImages {
    const NAME: &str = "listImages";
    const TITLE: &str = "List images";
    const DESCRIPTION: &str = "\
        List the root file systems that a sandbox can start from. Use it before createSandbox \
        when you need a language other than Python or bash, or a certain version. It does not \
        list sandboxes or pictures; for sandboxes, use listSandboxes instead. Returns each \
        image's name, languages and versions, and which is the default.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Images;

    async fn run(self, call: &ToolCall<'_>) -> Result<Images> {
        let default = &call.default_image();
        let described = call.list_images()?.into_iter().map(|image| async move {
            Image {
                versions: call.language_versions(&image).await,
                languages: image.languages.iter().map(ToString::to_string).collect(),
                default: default.as_ref() == Some(&image.name),
                name: image.name,
            }
        });
        Ok(Images { images: join_all(described).await })
    }
}
