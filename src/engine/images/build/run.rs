//! RUN, in a sandbox that ends with it.

use std::path::Path;

use super::mounts::Mounted;
use super::stage::State;
use super::{Builder, invalid};
use crate::dockerfile::words::Scope;
use crate::dockerfile::{Command, Run};
use crate::engine::changes::Changes;
use crate::engine::images::commit::Captured;
use crate::engine::{Batch, Error, Lease, LogKind, NewSandbox, Result, RunOptions};
use crate::file_changes::Attributes;
use crate::image::{Draft, Image, Layer};
use crate::wire::{
    self, Envs, ImageConfig, JobControl, JobKind, NetworkMode, Report, Signal, Status,
};

const SCRIPT: &str = "/.cryobox-script";
/// As under Docker, a step gets these with no ARG, and they are no part of the cache's key.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

impl Builder<'_> {
    pub(super) fn run_step(
        &mut self,
        state: &State,
        run: &Run,
        scope: Scope,
        stage: usize,
    ) -> Result<Layer> {
        let mounts = run.mounts.iter().map(|it| self.resolve_mount(state, it, scope, stage));
        let mut mounts = mounts.collect::<Result<Vec<_>>>()?;
        // One may lie within another.
        mounts.sort_by(|a, b| a.target.cmp(&b.target));
        let digests: Vec<_> = mounts.iter().map(|it| (&it.target, &it.digest)).collect();
        let (config, argv) = (&state.config, state.argv(&run.command));
        let is_script = matches!(run.command, Command::Script(_));
        let context = (scope.variables, &config.user, config.workdir(), run.has_network);
        let key = ("RUN", argv, is_script, context, digests);
        self.cached(state.files.as_ref(), key, |builder| builder.execute(state, run, &mounts))
    }

    fn execute(&mut self, state: &State, run: &Run, mounts: &[Mounted]) -> Result<Draft> {
        let (task, (root, argv)) = (self.task, self.root_of(state, run, mounts)?);
        let new = self.sandbox_on(root.clone(), run);
        let (lease, sandbox) =
            task.until_cancelled(task.engine.enter_ephemeral(&task.owner, new))?;
        let failure = failure_of(self.follow(&lease, argv)?);
        let has_caches = mounts.iter().any(Mounted::is_cache);
        if let Some(failure) = failure.as_ref().filter(|_| !self.build.keep_failed && !has_caches) {
            return Err(invalid(failure));
        }

        let targets = mounts.iter().map(|it| it.target.clone()).chain([SCRIPT.into()]).collect();
        let changes = Changes::InGuest(lease.exporter.clone(), Box::new((sandbox, lease)));
        let Captured { layer, excluded } = task.capture(changes, &root, targets, (&[], ""))?;
        for path in task.changed_by_step(&root, &excluded) {
            self.say(format_args!("note: {path:?} is the operator's, so no change to it is kept"));
        }
        mounts.iter().try_for_each(|mount| self.keep_cache(mount, &excluded))?;
        let Some(failure) = failure else { return Ok(layer) };
        if self.build.keep_failed {
            let image = task.store().configure(Some(&task.install(layer)?), &state.config)?;
            let new = NewSandbox { envs: self.arguments(state), ..self.sandbox_on(image, run) };
            let (kept, _) = task.wait(task.engine.create(&task.owner, new, &task.cancel))?;
            self.kept_sandbox = Some(kept.record.id);
        }
        Err(invalid(failure))
    }

    /// The step's image, and its command.
    fn root_of(
        &self,
        state: &State,
        run: &Run,
        mounts: &[Mounted],
    ) -> Result<(Image, Vec<String>)> {
        let envs = state.config.envs.clone().into_iter().chain(self.arguments(state)).collect();
        let config = ImageConfig { envs, is_build_step: true, ..state.config.clone() };
        let (files, room) = (state.files.as_ref(), self.task.room()?);
        let most = room.new_bytes.min(room.image_bytes);
        let (mut draft, _) = self.task.store().draft_config(files, &config, most)?;
        mounts.iter().try_for_each(|mount| self.mount(mount, &mut draft))?;
        let mut argv = state.argv(&run.command);
        if let Command::Script(text) = &run.command {
            draft.put_bytes(Path::new(SCRIPT), text.as_bytes(), &Attributes::new(0o755))?;
            argv = vec![SCRIPT.into()];
        }
        // Mounts are no part of the image's size.
        draft.size = 0;
        let id = hex::encode(rand::random::<[u8; 32]>());
        Ok((self.task.store().install_image(draft, &id, true)?, argv))
    }

    /// The variables that a step has, and its image has not.
    fn arguments(&self, state: &State) -> Envs {
        let is_proxy = |name: &String| {
            PROXY_ARGS.contains(&&*name.to_uppercase()) && !state.config.envs.contains_key(name)
        };
        let proxies = self.build.args.clone().into_iter().filter(|(name, _)| is_proxy(name));
        proxies.chain(state.args.clone()).collect()
    }

    fn sandbox_on(&self, image: Image, run: &Run) -> NewSandbox {
        let mut access = self.access();
        access.network = if run.has_network { access.network } else { Some(NetworkMode::None) };
        NewSandbox {
            build_step: Some(image),
            access,
            cpus: self.build.cpus,
            memory_mb: self.build.memory_mb,
            disk_mb: self.build.disk_mb,
            ..NewSandbox::default()
        }
    }

    /// Logs the command's output, and ends whatever it has left running.
    fn follow(&self, lease: &Lease, argv: Vec<String>) -> Result<Report> {
        let (task, line) = (self.task, "RUN".into());
        let work = JobKind::Command(wire::Command { line, argv, ..wire::Command::default() });
        let options = RunOptions { envs: Envs::new(), timeout: None };
        let started = task.wait(lease.run(&task.engine.images, work, options, None, &task.cancel));
        let job = started.map_err(|error| Error { remedy: None, ..error })?.job;
        let mut follower = lease.follow(job.clone(), LogKind::Call);
        loop {
            let Batch { output, report, .. } = task.until_cancelled(follower.next())?;
            output.iter().filter(|bytes| !bytes.is_empty()).for_each(|bytes| (self.log)(bytes));
            let Some(report) = report else { continue };
            report.notes.iter().for_each(|note| self.say(format_args!("note: {}", note.text)));
            if report.left_behind > 0 {
                let kill =
                    JobControl { stdin: None, close_stdin: false, signal: Some(Signal::Kill) };
                let _may_have_ended = task.wait(lease.control_job(job, kill));
            }
            return Ok(report);
        }
    }
}

fn failure_of(Report { status, exit_code, error, .. }: Report) -> Option<String> {
    match (status, exit_code) {
        (Status::Ok, _) => None,
        (Status::OutOfMemory, _) => Some("RUN ran out of memory; give the build more".into()),
        (_, Some(code)) => Some(format!("RUN exited with code {code}; see its output")),
        _ => Some(format!("RUN {:.200}; see its output", error.unwrap_or("was killed".into()))),
    }
}
