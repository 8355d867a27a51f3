//! Takes one stage through its steps.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::{Builder, at_line, invalid, plan};
use crate::dockerfile::ignore::clean;
use crate::dockerfile::words::Scope;
use crate::dockerfile::{Command, Instruction};
use crate::engine::{Error, Result};
use crate::file_changes::Attributes;
use crate::image::Layer;
use crate::layers::View;
use crate::wire::{Account, Envs, ImageConfig};

const SCRATCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_PORTS: usize = 16_384;

/// An image that is being built.
#[derive(Clone, Default)]
pub struct State {
    pub files: Option<Layer>,
    pub config: ImageConfig,
    pub args: Envs,
    /// This stage has a CMD of its own, which an ENTRYPOINT leaves alone.
    has_cmd: bool,
}

impl State {
    pub fn of_scratch() -> Self {
        let (envs, workdir) = ([("PATH".into(), SCRATCH_PATH.into())].into(), Some("/".into()));
        Self::of_image(None, ImageConfig { envs, workdir, is_oci: true, ..ImageConfig::default() })
    }

    pub fn of_image(files: Option<Layer>, mut config: ImageConfig) -> Self {
        config.envs.insert("PATH".into(), config.path());
        config.is_oci = true;
        Self { files, config, ..Self::default() }
    }

    /// Of an ARG and an ENV with one name, the later one counts.
    pub fn variables(&self) -> Envs {
        self.config.envs.clone().into_iter().chain(self.args.clone()).collect()
    }

    pub fn view(&self) -> Result<View> {
        Ok(self.files.as_ref().map(Layer::view).transpose()?.unwrap_or_default())
    }

    pub fn account(&self, user: &str) -> Result<Account> {
        let view = self.view()?;
        Account::find(user, |path| view.read_text(path)).map_err(invalid)
    }

    /// Relative to the working folder.
    pub fn absolute(&self, path: &str) -> PathBuf {
        Path::new("/").join(clean(&Path::new(self.config.workdir()).join(path).to_string_lossy()))
    }

    pub fn argv(&self, command: &Command) -> Vec<String> {
        match (command, &self.config.shell[..]) {
            (Command::Exec(words), _) => words.clone(),
            (Command::Shell(line) | Command::Script(line), []) => {
                ["/bin/sh", "-c", line].map(String::from).into()
            }
            (Command::Shell(line) | Command::Script(line), shell) => {
                shell.iter().chain([line]).cloned().collect()
            }
        }
    }

    /// Returns how many entries the field then has.
    fn add_to(&mut self, field: &str, entries: impl IntoIterator<Item = (String, Value)>) -> usize {
        let mut all = match self.config.other.remove(field) {
            Some(Value::Object(present)) => present,
            _ => Map::new(),
        };
        all.extend(entries);
        let count = all.len();
        self.config.other.insert(field.into(), all.into());
        count
    }

    fn expose(&mut self, word: &str) -> Result<()> {
        let ports = ports_of(word)?.into_iter().map(|port| (port, json!({})));
        match self.add_to("ExposedPorts", ports) <= MAX_PORTS {
            true => Ok(()),
            false => Err(invalid(format!("an image may expose {MAX_PORTS} ports; name fewer"))),
        }
    }
}

impl Builder<'_> {
    pub(super) fn build_stage(&mut self, index: usize) -> Result<State> {
        let stage = &self.file.stages[index];
        self.say(format_args!("[line {}] FROM {}", stage.line, stage.image));
        let base = self.state_of(&self.plan.input(self.file, &stage.image, index, false)?)?;
        if base
            .config
            .other
            .get("OnBuild")
            .and_then(Value::as_array)
            .is_some_and(|it| !it.is_empty())
        {
            let refusal = "the image has ONBUILD steps, which cryobox does not run; use another";
            return Err(at_line(stage.line)(invalid(refusal)));
        }
        let mut state = State { has_cmd: false, ..base };
        for step in &stage.steps {
            if self.task.cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            self.say(format_args!("[line {}] {:.300}", step.line, step.text));
            self.take_step(&mut state, &step.instruction, index).map_err(at_line(step.line))?;
        }
        Ok(state)
    }

    fn take_step(&mut self, state: &mut State, step: &Instruction, stage: usize) -> Result<()> {
        let (variables, expanded) = (&state.variables(), &self.plan.expanded.clone());
        let scope = Scope { variables, escape: self.file.escape, expanded };
        let expand = |word: &String| scope.expand(word).map_err(invalid);
        let expand_all = |words: &[String]| words.iter().map(expand).collect::<Result<Vec<_>>>();
        match step {
            Instruction::Run(run) => state.files = Some(self.run_step(state, run, scope, stage)?),
            Instruction::Copy(copy) => state.files = Some(self.copy(state, copy, scope, stage)?),
            Instruction::Env(text) => {
                for (name, value) in scope.pairs(text).map_err(invalid)? {
                    state.args.remove(&name);
                    state.config.envs.insert(name, value);
                }
            }
            Instruction::Arg(text) => {
                let (given, global) = (&self.build.args, &self.plan.global_args);
                state.args.extend(plan::declare(text, scope, given, global)?)
            }
            Instruction::Label(text) => {
                let labels = scope.pairs(text).map_err(invalid)?.into_iter();
                state.add_to("Labels", labels.map(|(name, value)| (name, value.into())));
            }
            Instruction::Workdir(path) => self.set_workdir(state, &expand(path)?)?,
            Instruction::User(user) => state.config.user = Some(expand(user)?),
            Instruction::Shell(words) => state.config.shell = words.clone(),
            Instruction::Cmd(command) => {
                (state.config.cmd, state.has_cmd) = (state.argv(command), true)
            }
            Instruction::Entrypoint(command) => {
                state.config.entrypoint = state.argv(command);
                state.config.cmd.retain(|_| state.has_cmd);
            }
            Instruction::Expose(words) => {
                let ports = expand_all(words)?.join(" ");
                let distinct: BTreeSet<_> = ports.split_whitespace().collect();
                distinct.into_iter().try_for_each(|word| state.expose(word))?
            }
            Instruction::Volume(paths) => {
                state.add_to("Volumes", expand_all(paths)?.into_iter().map(|it| (it, json!({}))));
            }
            Instruction::StopSignal(signal) => {
                state.config.other.insert("StopSignal".into(), expand(signal)?.into());
            }
            Instruction::Ignored => self.say("    ignored, since it means nothing to a sandbox"),
        }
        Ok(())
    }

    pub(super) fn set_workdir(&mut self, state: &mut State, path: &str) -> Result<()> {
        let folder = state.absolute(path);
        if !state.view()?.has_folder(&folder) {
            let Account { uid, gid, .. } =
                state.account(state.config.user.as_deref().unwrap_or("0"))?;
            let parent = state.files.as_ref();
            state.files = Some(self.cached(parent, ("WORKDIR", &folder, uid, gid), |builder| {
                let mut draft = builder.draft(parent)?;
                let attributes = Attributes { owner: (uid, gid), ..Attributes::new(0o755) };
                draft.ensure_folder(&folder, &attributes)?;
                Ok(draft)
            })?);
        }
        state.config.workdir = Some(folder.display().to_string());
        Ok(())
    }
}

/// Of `PORT[-LAST][/PROTOCOL]`, after any address and port of the host's.
fn ports_of(word: &str) -> Result<Vec<String>> {
    let (ports, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    let ports = ports.rsplit(':').next().unwrap_or(ports);
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let range = first.parse::<u16>().ok().zip(last.parse().ok());
    let (first, last) =
        range.ok_or_else(|| invalid(format!("{word:.40} is no port; correct it")))?;
    Ok((first..=last).map(|port| format!("{port}/{:.4}", protocol.to_lowercase())).collect())
}
