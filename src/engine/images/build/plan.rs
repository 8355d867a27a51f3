//! Which stages a build needs, and which images they start from.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use oci_spec::image::Arch;

use super::{Build, at_line, invalid};
use crate::dockerfile::words::{self, Scope};
use crate::dockerfile::{Dockerfile, Stage};
use crate::engine::{ImageTask, Result};
use crate::image::{Image, registry};
use crate::wire::Envs;

/// The names that cryobox's images share with Docker's.
const OWN_IMAGES: [&str; 4] = ["python", "node", "rust", "java"];

pub enum Input {
    Scratch,
    Stage(usize),
    Image(String),
}

#[derive(Default)]
pub struct Plan {
    /// The arguments that FROM has, and that a stage gets by naming them.
    pub global_args: Envs,
    /// In an order in which they can be built.
    pub stages: BTreeSet<usize>,
    /// Both by their reference.
    pub images: HashMap<String, Image>,
    pub missing: BTreeSet<String>,
    /// For [`Scope::expanded`].
    pub expanded: Rc<Cell<usize>>,
}

impl Plan {
    pub fn new(task: &ImageTask, file: &Dockerfile, build: &Build) -> Result<Self> {
        let mut plan = Self { global_args: platform_args(), ..Self::default() };
        for (line, text) in &file.args {
            let declared = declare(text, plan.scope(file), &build.args, &Envs::new());
            plan.global_args.extend(declared.map_err(at_line(*line))?);
        }
        let target = match &build.target {
            None => file.stages.len() - 1,
            Some(name) => position(&file.stages, name).ok_or_else(|| {
                invalid(format!("the Dockerfile has no stage {name:.100}; name one with AS"))
            })?,
        };
        let mut pending = vec![target];
        while let Some(index) = pending.pop() {
            if !plan.stages.insert(index) {
                continue;
            }
            let stage = &file.stages[index];
            plan.check_platform(file, stage).map_err(at_line(stage.line))?;
            let steps = stage.steps.iter();
            let inputs = steps.flat_map(|it| it.inputs().into_iter().map(|name| (it.line, name)));
            for (line, name) in inputs.chain([(stage.line, &stage.image)]) {
                match plan.input(file, name, index, line != stage.line).map_err(at_line(line))? {
                    Input::Scratch => {}
                    Input::Stage(earlier) => pending.push(earlier),
                    Input::Image(reference) => plan.find(task, reference).map_err(at_line(line))?,
                }
            }
        }
        Ok(plan)
    }

    /// What a name means in the stage with this index. Only `--from` takes a number.
    pub fn input(
        &self,
        file: &Dockerfile,
        name: &str,
        stage: usize,
        is_flag: bool,
    ) -> Result<Input> {
        let name = self.expand(file, name)?;
        let number = name.parse().ok().filter(|_| is_flag);
        match number
            .or(position(&file.stages[..if is_flag { file.stages.len() } else { stage }], &name))
        {
            Some(index) if index < stage => Ok(Input::Stage(index)),
            Some(_) => Err(invalid(format!("{name:.100} is no earlier stage; move it up"))),
            None if name == "scratch" => Ok(Input::Scratch),
            None => Ok(Input::Image(name)),
        }
    }

    /// An image may have been pulled under the short or the full form of its reference. Only the
    /// bare `python` is cryobox's own, and `python:latest` is the registry's.
    fn find(&mut self, task: &ImageTask, reference: String) -> Result<()> {
        let short = reference.trim_start_matches("docker.io/").trim_start_matches("library/");
        let full = format!("docker.io/library/{short}");
        let mut name_to_pull = reference.clone();
        for name in [&*reference, short, &full] {
            let Some(found) = task.engine.images.find(&task.owner, name)? else { continue };
            let is_ours = OWN_IMAGES.contains(&name.trim_end_matches(":latest"));
            if !is_ours || OWN_IMAGES.contains(&&*reference) {
                self.images.insert(reference.clone(), task.obtain(found)?);
                return Ok(());
            }
            name_to_pull.clone_from(&full);
        }
        registry::parse(&reference)?;
        self.missing.insert(name_to_pull);
        Ok(())
    }

    fn check_platform(&self, file: &Dockerfile, stage: &Stage) -> Result<()> {
        let Some(platform) = &stage.platform else { return Ok(()) };
        let asked =
            self.expand(file, platform)?.replace("x86_64", "amd64").replace("aarch64", "arm64");
        let own = format!("linux/{}", Arch::default());
        if asked.is_empty() || asked.starts_with(&own) {
            return Ok(());
        }
        Err(invalid(format!("this host runs {own}, and not {asked:.100}; remove --platform")))
    }

    fn expand(&self, file: &Dockerfile, word: &str) -> Result<String> {
        self.scope(file).expand(word).map_err(invalid)
    }

    fn scope(&self, file: &Dockerfile) -> Scope<'_> {
        Scope { variables: &self.global_args, escape: file.escape, expanded: &self.expanded }
    }
}

/// The values that an ARG gives: the caller's, or else its own, or else `inherited` ones.
pub fn declare(text: &str, scope: Scope, given: &Envs, inherited: &Envs) -> Result<Envs> {
    let mut declared = Envs::new();
    for word in words::split(text, scope.escape) {
        let (name, default) = word.split_once('=').map_or((word, None), |(it, to)| (it, Some(to)));
        let default = default.map(|value| scope.expand(value)).transpose().map_err(invalid)?;
        let value = given.get(name).cloned().or(default).or(inherited.get(name).cloned());
        declared.extend(value.map(|value| (name.into(), value)));
    }
    Ok(declared)
}

fn position(stages: &[Stage], name: &str) -> Option<usize> {
    stages.iter().position(|stage| stage.name == Some(name.to_lowercase()))
}

fn platform_args() -> Envs {
    let arch = Arch::default().to_string();
    let values = [
        ("PLATFORM", &*format!("linux/{arch}")),
        ("OS", "linux"),
        ("ARCH", &arch),
        ("VARIANT", ""),
    ]
    .map(|(name, value)| (name, value.to_owned()));
    let with = |prefix| values.clone().map(|(name, value)| (format!("{prefix}{name}"), value));
    with("TARGET").into_iter().chain(with("BUILD")).collect()
}
