//! Builds a Dockerfile. Each RUN has a sandbox of its own. The daemon writes the layers of COPY,
//! ADD and WORKDIR itself, since they run nothing.

mod account;
mod copy;
mod mounts;
mod plan;
mod run;
mod stage;
mod template;

use std::collections::HashMap;
use std::fs::File;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{ImageInfo, ImageTask};
use crate::dockerfile::{self, Dockerfile};
use crate::engine::capacity::limits;
use crate::engine::{Code, Error, NetworkRequest, Result};
use crate::file_changes::Attributes;
use crate::image::{self, Draft, Layer, Tarball};
use crate::layers::View;
use crate::wire::{Envs, NetworkMode};
use plan::{Input, Plan};
use stage::State;

pub(super) use template::login_shell;

/// A step that no build has needed for this long leaves the cache.
const CACHE_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub dockerfile: String,
    pub args: Envs,
    /// The stage to build, if not the last.
    pub target: Option<String>,
    pub no_cache: bool,
    /// Make a sandbox of a RUN that fails.
    pub keep_failed: bool,
    /// These are for each RUN.
    pub network: Option<NetworkMode>,
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
    pub disk_mb: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum BuildReport {
    Built(ImageInfo),
    /// Nothing was done, since these images must be pulled first.
    Needs(Vec<String>),
    /// A step has failed. With `keep_failed`, a RUN leaves this sandbox.
    Failed {
        cause: String,
        sandbox: Option<String>,
    },
}

struct Builder<'a> {
    task: &'a ImageTask,
    build: &'a Build,
    file: &'a Dockerfile,
    plan: Plan,
    no_cache: bool,
    log: &'a dyn Fn(&[u8]),
    /// A tarball until a step needs it.
    tarball: Option<File>,
    context: Option<Draft>,
    /// The stages that are done, by their index.
    stages: HashMap<usize, State>,
    kept_sandbox: Option<String>,
}

impl ImageTask {
    /// `context` is a tarball of the files for COPY and ADD.
    pub fn build(
        &self,
        build: &Build,
        context: Option<File>,
        log: &dyn Fn(&[u8]),
    ) -> Result<BuildReport> {
        if build.dockerfile.len() > dockerfile::MAX_BYTES {
            return Err(Code::LimitExceeded.because("the Dockerfile is over 1 MiB; shorten it"));
        }
        limits::check_no_nul("the Dockerfile", &build.dockerfile)?;
        limits::check_envs(&build.args)?;
        let file = Dockerfile::parse(&build.dockerfile)?;
        let plan = Plan::new(self, &file, build)?;
        if !plan.missing.is_empty() {
            return Ok(BuildReport::Needs(plan.missing.into_iter().collect()));
        }
        self.store().prune_cache(&self.owner.to_string(), CACHE_LIFETIME)?;
        let recording = self.record_build();
        let log = |bytes: &[u8]| {
            recording.write(bytes);
            log(bytes)
        };
        let mut builder =
            Builder { tarball: context, ..Builder::new(self, (build, &file), plan, &log) };
        let report = match builder.run() {
            Ok(State { files, config, .. }) => self
                .finish(self.store().configure(files.as_ref(), &config)?)
                .map(BuildReport::Built),
            Err(error) if error.code == Code::Interrupted || error.remedy.is_some() => Err(error),
            Err(error) => Ok(BuildReport::Failed {
                cause: error.message,
                sandbox: builder.kept_sandbox.take(),
            }),
        };
        recording.end(match &report {
            Ok(BuildReport::Failed { cause, .. }) | Err(Error { message: cause, .. }) => {
                Some(cause)
            }
            Ok(_) => None,
        });
        report
    }
}

impl<'a> Builder<'a> {
    fn new(
        task: &'a ImageTask,
        (build, file): (&'a Build, &'a Dockerfile),
        plan: Plan,
        log: &'a dyn Fn(&[u8]),
    ) -> Self {
        let (no_cache, (tarball, context, stages, kept_sandbox)) =
            (build.no_cache, Default::default());
        Self { task, build, file, plan, no_cache, log, tarball, context, stages, kept_sandbox }
    }

    fn run(&mut self) -> Result<State> {
        let mut last = State::default();
        for index in self.plan.stages.clone() {
            last = self.build_stage(index)?;
            self.stages.insert(index, last.clone());
        }
        Ok(last)
    }

    fn say(&self, line: impl std::fmt::Display) {
        (self.log)(format!("{line}\n").as_bytes());
    }

    fn access(&self) -> NetworkRequest {
        NetworkRequest { network: self.build.network, ..NetworkRequest::default() }
    }

    /// The layer that has been made for `key` on top of `parent`, or else a new one from `make`.
    fn cached(
        &mut self,
        parent: Option<&Layer>,
        key: impl Serialize,
        make: impl FnOnce(&mut Self) -> Result<Draft>,
    ) -> Result<Layer> {
        let (key, owner) = (cache_key((parent.map(Layer::id), key))?, self.task.owner.to_string());
        if !self.no_cache
            && let Some(layer) = self.task.store().cached(&owner, &key)?
        {
            self.say("    cached");
            return Ok(layer);
        }
        let layer = make(self).and_then(|draft| self.task.install(draft))?;
        self.task.store().set_cached(&owner, &key, &layer)?;
        Ok(layer)
    }

    fn draft(&self, parent: Option<&Layer>) -> Result<Draft> {
        Ok(self.task.store().draft(parent, self.task.room()?)?)
    }

    /// The files of a stage or an image, with its top layer, or else those of the context.
    fn source(&mut self, from: Option<&String>, stage: usize) -> Result<(View, Option<Layer>)> {
        let Some(from) = from else { return Ok((self.context()?, None)) };
        let files = self.state_of(&self.plan.input(self.file, from, stage, true)?)?.files;
        Ok((files.as_ref().map(Layer::view).transpose()?.unwrap_or_default(), files))
    }

    fn state_of(&self, input: &Input) -> Result<State> {
        let missing = || Error::internal("the build's plan lacks a stage or an image");
        Ok(match input {
            Input::Scratch => State::of_scratch(),
            Input::Stage(index) => self.stages.get(index).ok_or_else(missing)?.clone(),
            Input::Image(reference) => {
                let image = self.plan.images.get(reference).ok_or_else(missing)?;
                State::of_image(self.task.store().files_of(image)?, image.config())
            }
        })
    }

    fn context(&mut self) -> Result<View> {
        if let Some(tarball) = self.tarball.take() {
            let (mut draft, root) = (self.draft(None)?, std::path::Path::new("/"));
            let as_roots = |attributes: &mut Attributes| attributes.owner = (0, 0);
            image::unpack(tarball, Tarball::Files(root, &as_roots), &mut draft)?;
            self.context = Some(draft);
        }
        let none = "this build has no folder to copy from; use a here-document, or RUN";
        self.context.as_ref().map(|draft| draft.view.clone()).ok_or_else(|| invalid(none))
    }
}

fn cache_key(parts: impl Serialize) -> Result<String> {
    Ok(hex::encode(Sha256::digest(serde_json::to_vec(&parts).map_err(Error::internal)?)))
}

fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidArgument.because(message)
}

fn at_line(line: usize) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("line {line} of the Dockerfile"))
}

impl From<dockerfile::Error> for Error {
    fn from(error: dockerfile::Error) -> Self {
        invalid(error.to_string())
    }
}
