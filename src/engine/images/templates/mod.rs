//! Templates: images that say what size their sandboxes have, and what runs in them from the start.
//!
//! Each tag of a template is an image of its owner, called `NAME:TAG`, with a label that holds its
//! [`Launch`]. So templates need no records, and are counted, backed up and removed as images are.
//!
//! | File | Job |
//! |---|---|
//! | `recipe` | What a template is built from |
//! | `start` | Running the start command, and keeping the result as a snapshot |

mod recipe;
mod start;

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Found, ImageName, ImageTask, Images};
use crate::engine::capacity::limits::{MIN_RESOURCES, at_most};
use crate::engine::{Code, Engine, Error, NewSandbox, Owner, Result, blocking};
use crate::image::Image;
use crate::wire::{Account, ImageConfig};

pub use recipe::{
    Action, BuildEvent, BuildPhase, Observer, TemplateBase, TemplateFiles, TemplateRecipe,
    TemplateStep,
};

/// The account that a template's steps and sandboxes have, unless it names another.
pub const DEFAULT_USER: &str = "user";
const LABEL: &str = "cryobox.template";

/// How a template's sandboxes start. It is stored, so a new field needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    /// The id of the build that made it.
    pub build: String,
    pub created_at: Timestamp,
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
    pub disk_mb: Option<u64>,
    /// Without it, each user works in their home.
    pub workdir: Option<String>,
    pub start_command: Option<String>,
    /// It is repeated until it succeeds.
    pub ready_command: Option<String>,
}

/// One tag of a template.
#[derive(Clone)]
pub struct Template {
    pub name: String,
    pub tag: String,
    pub launch: Launch,
    pub(super) image: Found,
}

impl Launch {
    pub(in crate::engine) fn of(config: &ImageConfig) -> Option<Self> {
        serde_json::from_str(config.other.get("Labels")?.get(LABEL)?.as_str()?).ok()
    }

    pub(super) fn add_to(&self, config: &mut ImageConfig) -> Result<()> {
        let labels = config.other.entry("Labels").or_insert(Value::Null);
        if !labels.is_object() {
            *labels = json!({});
        }
        labels[LABEL] = serde_json::to_string(self).map_err(Error::internal)?.into();
        Ok(())
    }

    fn has_commands(&self) -> bool {
        self.start_command.is_some() || self.ready_command.is_some()
    }

    /// A label may come from anyone's image, so its sizes can be absurd.
    fn sandbox(&self) -> NewSandbox {
        NewSandbox {
            cpus: self.cpus.map(|cpus| cpus.max(MIN_RESOURCES.cpus)),
            memory_mb: self.memory_mb.map(|size| size.max(MIN_RESOURCES.memory_mb)),
            disk_mb: self.disk_mb.map(|size| size.max(MIN_RESOURCES.disk_mb)),
            ..NewSandbox::default()
        }
    }
}

impl Template {
    fn of(image: Found) -> Option<Self> {
        // The store takes `NAME` and `NAME:latest` for one name.
        let (name, tag) = image.info.name.split_once(':').unwrap_or((&image.info.name, "latest"));
        Some(Self { name: name.into(), tag: tag.into(), launch: image.launch()?, image })
    }

    pub fn image_name(&self) -> String {
        image_name(&self.name, &self.tag)
    }
}

impl Images {
    pub fn template(&self, owner: &Owner, name: &str, tag: &str) -> Result<Option<Template>> {
        Ok(self.find(owner, &image_name(name, tag))?.and_then(Template::of))
    }

    /// Every tag of the owner's templates, or of the one with this name.
    pub async fn templates(&self, owner: &Owner, name: Option<&str>) -> Result<Vec<Template>> {
        let (storage, owner, name) = (self.storage.clone(), owner.clone(), name.map(String::from));
        let is_wanted =
            move |it: &Found| name.is_none() || it.info.name.split(':').next() == name.as_deref();
        blocking(move || {
            let images = super::choice::named_by(&storage, Some(&owner))?.into_iter();
            Ok(images.filter(is_wanted).filter_map(Template::of).collect())
        })
        .await
    }

    /// [`DEFAULT_USER`], if the default image has that account.
    pub async fn default_user(&self, owner: &Owner) -> Result<Option<String>> {
        let view = self.choose(owner, None, None).await?.image.layer.view()?;
        Ok(Account::find(DEFAULT_USER, |path| view.read_text(path)).ok().and_then(|it| it.name))
    }
}

impl Engine {
    /// The tags move only once all has succeeded.
    pub async fn build_template(
        self: &Arc<Self>,
        owner: &Owner,
        (name, tags): (&str, &[String]),
        mut recipe: TemplateRecipe,
        observer: Observer,
    ) -> Result<()> {
        let (most, launch) = (self.limits.largest()?, &mut recipe.launch);
        launch
            .memory_mb
            .map(|size| at_most("its memory in MiB", size, most.memory_mb))
            .transpose()?;
        launch.disk_mb.map(|size| at_most("its disk in MiB", size, most.disk_mb)).transpose()?;
        if launch.cpus.is_some_and(|cpus| cpus > most.cpus) {
            let note =
                format!("note: it gets {} CPUs, the most that this host allows\n", most.cpus);
            observer(BuildEvent::Output(note.as_bytes()));
            launch.cpus = Some(most.cpus);
        }
        let first = tags.first().map(|tag| own_name(name, tag));
        let first = first.ok_or_else(|| Error::internal("a build has no tag"))?;
        let (cancel, observe) = (self.images.background.until_removed(owner), observer.clone());
        let build = async {
            let work = move |task: &ImageTask| {
                let recording = task.record_build();
                let built = task.build_template(recipe, &|event| {
                    if let BuildEvent::Output(bytes) = event {
                        recording.write(bytes);
                    }
                    observe(event)
                });
                recording.end(built.as_ref().err().map(|error| &*error.message));
                built
            };
            let (image, launch) = ImageTask::run(self, owner, first.clone(), &cancel, work).await?;
            let started = self.start_template(owner, (&first.name, &image), &launch, &*observer);
            let started =
                cancel.run_until_cancelled(started).await.ok_or_else(Error::cancelled)??;
            let _alone = self.images.tagging.of(owner).acquire_owned().await;
            if let Some(started) = started {
                started.save(self).await?;
            }
            let tagged = self.set_tags(owner, (name, tags), image, &cancel).await;
            self.remove_unused_starts(owner).await.and(tagged)
        };
        super::background::within_time_limit(build).await
    }

    /// Gives the template's build more tags.
    pub async fn tag_template(
        self: &Arc<Self>,
        owner: &Owner,
        template: Template,
        tags: &[String],
    ) -> Result<()> {
        let _alone = self.images.tagging.of(owner).acquire_owned().await;
        let cancel = self.images.background.until_removed(owner);
        let image = self.images.obtain(owner, template.image).await?;
        let tagged = self.set_tags(owner, (&template.name, tags), image, &cancel).await;
        self.remove_unused_starts(owner).await.and(tagged)
    }

    /// Sandboxes that were made from them go on.
    pub async fn remove_templates(&self, owner: &Owner, templates: Vec<Template>) -> Result<()> {
        let _alone = self.images.tagging.of(owner).acquire_owned().await;
        for name in templates.into_iter().map(|it| it.image_name()).collect::<Vec<_>>() {
            self.images.remove(owner, &name, false).await?;
        }
        self.remove_unused_starts(owner).await
    }

    /// What a sandbox of the template starts from. If its snapshot has gone, this makes another.
    pub async fn template_source(
        self: &Arc<Self>,
        owner: &Owner,
        template: &Template,
    ) -> Result<NewSandbox> {
        let (name, Template { launch, image, .. }) = (template.image_name(), template);
        if !launch.has_commands() {
            return Ok(NewSandbox { image: Some(name), ..launch.sandbox() });
        }
        let snapshot = start::snapshot_name(&image.info.digest);
        let is_missing = async || match self.snapshots.resolve(owner, &snapshot).await {
            Err(error) if error.code == Code::NotFound => Ok(true),
            found => found.map(|_| false),
        };
        if is_missing().await? {
            let _alone = self.images.tagging.of(owner).acquire_owned().await;
            let image = &self.images.obtain(owner, image.clone()).await?;
            if is_missing().await?
                && let Some(started) =
                    self.start_template(owner, (&name, image), launch, &|_| {}).await?
            {
                started.save(self).await?;
            }
        }
        Ok(NewSandbox { from_snapshot: Some(snapshot), ..NewSandbox::default() })
    }

    async fn set_tags(
        self: &Arc<Self>,
        owner: &Owner,
        (name, tags): (&str, &[String]),
        image: Image,
        cancel: &CancellationToken,
    ) -> Result<()> {
        for tag in tags {
            let present = self.images.find(owner, &image_name(name, tag))?;
            if present.is_some_and(|it| it.launch().is_none()) {
                return Err(Code::Conflict.because(format!(
                    "the image {name}:{tag} is no template; remove it, or choose another name or tag"
                )));
            }
        }
        for tag in tags {
            let task = ImageTask::new(self, owner, own_name(name, tag), cancel.clone());
            let image = image.clone();
            blocking(move || task.finish(image)).await?;
        }
        Ok(())
    }
}

/// Refuses what an image's name could not hold, or could not give back.
pub fn check_template_word(what: &str, word: &str) -> Result<()> {
    const MAX_BYTES: usize = 120;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let starts_well = word.starts_with(|c: char| c.is_ascii_alphanumeric());
    if starts_well && word.len() <= MAX_BYTES && word.chars().all(is_plain) {
        return Ok(());
    }
    Err(Code::InvalidArgument.because(format!(
        "{:?} is not a template's {what}; use up to {MAX_BYTES} letters, digits and ._-, starting \
         with a letter or digit",
        format!("{word:.200}")
    )))
}

fn image_name(name: &str, tag: &str) -> String {
    format!("{name}:{tag}")
}

fn own_name(name: &str, tag: &str) -> ImageName {
    ImageName { name: image_name(name, tag), is_shared: false }
}
