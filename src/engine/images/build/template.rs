//! Takes a template through its steps. They are a Dockerfile's, with other defaults: they belong to
//! an ordinary user, start in that user's home, and run in a login shell.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::copy::{Item, owner_of, parse_mode};
use super::plan::Plan;
use super::stage::State;
use super::{Build, Builder, CACHE_LIFETIME, cache_key, invalid};
use crate::dockerfile::words::Scope;
use crate::dockerfile::{Command, Dockerfile, Run, Stage};
use crate::engine::capacity::limits;
use crate::engine::images::templates::{
    Action, BuildEvent, BuildPhase, DEFAULT_USER, Launch, TemplateBase, TemplateFiles,
    TemplateRecipe,
};
use crate::engine::images::{ImageTask, Images};
use crate::engine::{Code, Error, Owner, Result};
use crate::file_changes::Attributes;
use crate::image::{self, Image, Layer, Tarball};
use crate::layers::View;
use crate::wire::ImageConfig;

/// A template that is being built.
struct Progress {
    state: State,
    workdir: Option<String>,
}

/// The words that run `line` with the user's profile. Debian's replaces `PATH`, so the image's own
/// is put back in front.
pub fn login_shell(view: &View, config: &ImageConfig, line: &str) -> Vec<String> {
    let shell = if view.has_file("/bin/bash") { "/bin/bash" } else { "/bin/sh" };
    let script = r#"[ "$PATH" = "$1" ] || PATH="$1:$PATH"; eval "set --; $2""#;
    [shell, "-l", "-c", script, shell, &config.path(), line].map(String::from).into()
}

impl Images {
    /// The upload that the owner has stored under this hash, if it is still in the cache.
    pub fn template_files(&self, owner: &Owner, hash: &str) -> Result<Option<TemplateFiles>> {
        Ok(self.storage.images.cached(&owner.to_string(), &files_key(hash)?)?.map(TemplateFiles))
    }
}

impl ImageTask {
    /// Nothing checks the hash, which only its owner can look up.
    pub fn store_template_files(&self, hash: &str, tarball: impl Read) -> Result<TemplateFiles> {
        let (mut draft, owner) = (self.store().draft(None, self.room()?)?, self.owner.to_string());
        let as_roots = |attributes: &mut Attributes| attributes.owner = (0, 0);
        image::unpack(tarball, Tarball::Files(Path::new("/"), &as_roots), &mut draft)?;
        let layer = self.install(draft)?;
        self.store().prune_cache(&owner, CACHE_LIFETIME)?;
        self.store().set_cached(&owner, &files_key(hash)?, &layer)?;
        Ok(TemplateFiles(layer))
    }

    /// The image has no name yet.
    pub(in crate::engine::images) fn build_template(
        &self,
        TemplateRecipe { base, steps, no_cache, mut launch }: TemplateRecipe,
        observer: &dyn Fn(BuildEvent),
    ) -> Result<(Image, Launch)> {
        let log = |bytes: &[u8]| observer(BuildEvent::Output(bytes));
        let build = Build { no_cache, disk_mb: launch.disk_mb, ..Build::default() };
        let (file, is_template) = (only_from("scratch"), matches!(base, TemplateBase::Template(_)));
        self.store().prune_cache(&self.owner.to_string(), CACHE_LIFETIME)?;
        let base = self.template_base(base, &log)?;
        let inherited = Launch::of(&base.config()).filter(|_| is_template).unwrap_or_default();
        let mut builder = Builder::new(self, (&build, &file), Plan::default(), &log);
        let mut state = State::of_image(self.store().files_of(&base)?, base.config());
        if !is_template {
            state.config.envs.remove("HOME");
            builder.add_account(&mut state, DEFAULT_USER)?;
            state.config.user = Some(DEFAULT_USER.into());
        }
        let mut progress = Progress { state, workdir: inherited.workdir };
        for (index, step) in steps.iter().enumerate() {
            if self.cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            observer(BuildEvent::Begins(BuildPhase::Step(index)));
            builder.say(format_args!(
                "[{}/{}] {:.300}",
                index + 1,
                steps.len(),
                text(&step.action)
            ));
            builder.no_cache |= step.no_cache;
            builder.act(&mut progress, &step.action)?;
        }
        if launch.start_command.is_none() && launch.ready_command.is_none() {
            launch.start_command = inherited.start_command;
            launch.ready_command = inherited.ready_command;
        }
        let mut state = progress.as_user(None)?;
        launch.workdir = progress.workdir;
        launch.add_to(&mut state.config)?;
        Ok((self.store().configure(state.files.as_ref(), &state.config)?, launch))
    }

    fn template_base(&self, base: TemplateBase, log: &dyn Fn(&[u8])) -> Result<Image> {
        let (reference, login) = match base {
            TemplateBase::Template(template) => return self.obtain(template.image),
            TemplateBase::Image { reference, login } => (reference, login),
            TemplateBase::DefaultImage => {
                let default =
                    self.until_cancelled(self.engine.images.choose(&self.owner, None, None))?;
                log(format!("FROM {}\n", default.name).as_bytes());
                return Ok(default.image);
            }
        };
        log(format!("FROM {reference:.300}\n").as_bytes());
        let plan = || Plan::new(self, &only_from(&reference), &Build::default());
        for missing in plan()?.missing {
            log(format!("pulling {missing}\n").as_bytes());
            let pulled = self.pull(&missing, login.clone());
            pulled.map_err(|error| error.context(format_args!("cannot pull {missing:?}")))?;
        }
        let image = plan()?.images.into_values().next();
        image.ok_or_else(|| invalid("a template needs an image with a shell; name one"))
    }
}

impl Progress {
    /// The image as a step of this user sees it, or else one of its own user.
    fn as_user(&self, user: Option<&String>) -> Result<State> {
        let mut state = self.state.clone();
        state.config.user = user.cloned().or(state.config.user);
        let account = state.account(state.config.user.as_deref().unwrap_or("0"));
        let account = account.map_err(|error| Error { code: Code::NotFound, ..error })?;
        let has_home = state.view()?.has_folder(&account.home);
        let home = if has_home { account.home } else { "/".into() };
        state.config.workdir = Some(self.workdir.clone().unwrap_or(home));
        Ok(state)
    }
}

impl Builder<'_> {
    fn act(&mut self, progress: &mut Progress, action: &Action) -> Result<()> {
        let user = if let Action::Run { user, .. } = action { user.as_ref() } else { None };
        let mut state = progress.as_user(user)?;
        let (variables, expanded) = (&state.variables(), &self.plan.expanded.clone());
        let (mut with_home, scope) =
            (variables.clone(), Scope { variables, escape: '\\', expanded });
        let home = state.account(state.config.user.as_deref().unwrap_or("0"))?.home;
        with_home.entry("HOME".into()).or_insert(home);
        // Only `$` is special in these.
        let expand = |text: &String| {
            limits::check_no_nul("the step", text)?;
            let scope = Scope { variables: &with_home, ..scope };
            scope.expand_text(&text.replace('\\', r"\\")).map_err(invalid)
        };
        match action {
            Action::Run { command, .. } => {
                limits::check_no_nul("the command", command)?;
                let command = Command::Exec(login_shell(&state.view()?, &state.config, command));
                let run = Run { command, mounts: Vec::new(), has_network: true };
                progress.state.files = Some(self.run_step(&state, &run, scope, 0)?);
            }
            Action::Copy { files, source, destination, owner, mode } => {
                let owner = owner.as_ref().map(expand).transpose()?.or(state.config.user.clone());
                let owner = owner_of(&state, owner.as_deref().unwrap_or("0"))?;
                let mode = mode.as_deref().map(parse_mode).transpose()?;
                let (item, destination) = (item_in(&files.0, source)?, expand(destination)?);
                let items = (&[item][..], vec![(PathBuf::from(source), files.0.id().to_owned())]);
                let layer = self.put_items(&state, items, &destination, (Some(owner), mode));
                progress.state.files = Some(layer?);
            }
            Action::Env(pairs) => {
                for (name, value) in pairs {
                    progress.state.config.envs.insert(name.clone(), expand(value)?);
                }
                limits::check_envs(&pairs.iter().cloned().collect())?;
            }
            Action::Workdir(path) => {
                self.set_workdir(&mut state, &expand(path)?)?;
                (progress.state.files, progress.workdir) = (state.files, state.config.workdir);
            }
            Action::User(name) => {
                let name = expand(name)?;
                self.add_account(&mut progress.state, &name)?;
                progress.state.config.user = Some(name);
            }
        }
        Ok(())
    }
}

/// A link is copied as it is. For a pattern, it is the folder that has all the matches.
fn item_in(files: &Layer, source: &str) -> Result<Item> {
    let (view, source) = (files.view()?, Path::new("/").join(source));
    let is_plain = |part: &&std::ffi::OsStr| !part.to_string_lossy().contains(['*', '?', '[', '{']);
    let folder: PathBuf = source.iter().take_while(is_plain).collect();
    let node = [&source, &folder].into_iter().find_map(|it| view.find_no_follow(it).ok().flatten());
    let node = node.ok_or_else(|| invalid("the upload lacks that source; check its path"))?;
    Ok(Item { name: node.name().into(), node, may_be_tarball: false })
}

fn only_from(image: &str) -> Dockerfile {
    let stage = Stage { line: 1, name: None, image: image.into(), platform: None, steps: vec![] };
    Dockerfile { escape: '\\', args: Vec::new(), stages: vec![stage] }
}

fn files_key(hash: &str) -> Result<String> {
    cache_key(("FILES", hash))
}

/// For the log, which shows no variable's value.
fn text(action: &Action) -> String {
    match action {
        Action::Run { command, .. } => format!("RUN {command}"),
        Action::Copy { source, destination, .. } => format!("COPY {source} {destination}"),
        Action::Env(pairs) => pairs.iter().fold("ENV".into(), |all, (name, _)| all + " " + name),
        Action::Workdir(path) => format!("WORKDIR {path}"),
        Action::User(name) => format!("USER {name}"),
    }
}
