//! The tools that list and make images.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::outcome::DEFAULT_WAIT;
use super::{Effect, Tool, ToolCall};
use crate::service::{Build, BuildReport, Code, ImageSource, MIN_RESOURCES, Progress, Result};
use crate::wire::Envs;

/// Finding an image's versions takes a sandbox.
const MAX_WITH_VERSIONS: usize = 16;

#[derive(Deserialize, JsonSchema)]
pub struct ListImages {}

#[derive(Serialize, JsonSchema)]
pub struct Images {
    /// The host's images, and your own.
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
        let mut images = call.list_images()?;
        images.sort_by_key(|it| (Some(&it.name) != default.as_ref(), it.name.contains([':', '/'])));
        let described = images.into_iter().enumerate().map(|(index, image)| async move {
            Image {
                versions: match index < MAX_WITH_VERSIONS {
                    true => call.language_versions(&image).await,
                    false => BTreeMap::new(),
                },
                languages: image.languages.iter().map(ToString::to_string).collect(),
                default: default.as_ref() == Some(&image.name),
                name: image.name,
            }
        });
        let mut images = join_all(described).await;
        images.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Images { images })
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct CreateImage {
    /// What createSandbox will take as image. It replaces any image of yours with this name.
    name: String,
    /// The id or name of a sandbox, whose files become the image. Its envs stay out.
    sandbox_id: Option<String>,
    /// Instead of sandbox_id: a Dockerfile's text. FROM names an image of this host or of a
    /// registry. There is no folder to COPY from, so use here-documents.
    dockerfile: Option<String>,
    /// Values for the Dockerfile's ARGs.
    #[serde(default)]
    build_args: Envs,
    /// Memory limit for each RUN, in MiB. Default 8192, or what the host has.
    #[schemars(range(min = MIN_RESOURCES.memory_mb))]
    memory_mb: Option<u64>,
    /// If a RUN fails, make a sandbox of its files to look into.
    #[serde(default)]
    keep_failed: bool,
    /// Seconds for which this call blocks. After that the work goes on, and the status is
    /// "running". Default 50.
    #[schemars(range(min = 0, max = 86400))]
    wait: Option<f64>,
}

#[derive(Serialize, JsonSchema)]
pub struct Made {
    /// If it is "running", call again with only the name.
    status: BuildStatus,
    /// The end of the build's output since the last call.
    log: String,
    /// What runCode can run in the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    languages: Option<Vec<String>>,
    /// The line that failed, and how.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// With keep_failed: the sandbox that has the failed step's files.
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum BuildStatus {
    Ok,
    Failed,
    Running,
}

impl Tool for CreateImage {
    const NAME: &str = "createImage";
    const TITLE: &str = "Make an image";
    const DESCRIPTION: &str = "\
        Make an image of your own, from a sandbox's files or by building a Dockerfile. Use it for \
        an environment that many sandboxes will start from, or to use a registry's image, with a \
        Dockerfile of just FROM. It keeps no variables or processes; for those, use \
        createSnapshot instead. Returns status, the end of the build's output and any error; if \
        the status is \"running\", call it again with only the name.";
    const EFFECT: Effect = Effect::Changes;
    const OPEN_WORLD: bool = true;
    type Output = Made;

    async fn run(self, call: &ToolCall<'_>) -> Result<Made> {
        let Self { name, build_args: args, memory_mb, keep_failed, .. } = self;
        let source = match (self.sandbox_id, self.dockerfile) {
            (Some(_), Some(_)) => {
                return Err(Code::InvalidArgument
                    .because("give either sandbox_id or dockerfile, and not both"));
            }
            (sandbox, None) => sandbox.map(ImageSource::Sandbox),
            (None, Some(dockerfile)) => {
                let build = Build { dockerfile, args, memory_mb, keep_failed, ..Build::default() };
                Some(ImageSource::Dockerfile(build))
            }
        };
        let wait = Duration::from_secs_f64(self.wait.unwrap_or(DEFAULT_WAIT));
        let Progress { log, report } = call.create_image(name, source, wait).await?;
        let made = |status| Made { status, log, languages: None, error: None, sandbox_id: None };
        Ok(match report {
            None => made(BuildStatus::Running),
            Some(BuildReport::Built(image)) => {
                let languages = Some(image.languages.iter().map(ToString::to_string).collect());
                Made { languages, ..made(BuildStatus::Ok) }
            }
            Some(BuildReport::Failed { cause, sandbox }) => {
                Made { error: Some(cause), sandbox_id: sandbox, ..made(BuildStatus::Failed) }
            }
            Some(BuildReport::Needs(_)) => {
                return Err(Code::Conflict.because("a base image was just removed; try again"));
            }
        })
    }
}
