//! Calls that make, find, change and end sandboxes.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{
    Call, Description, Filter, Lease, NetworkRequest, NewSandbox, NoticeReader, Record, Result,
    RunOptions, Update,
};
use crate::engine::{Page, Sandbox};
use crate::wire::{Command, Envs, JobKind, NetworkMode, Note, ReportOptions};

pub struct Creation {
    pub sandbox: Description,
    /// False if an existing one was reused.
    pub created: bool,
    /// The job that runs the image's own command.
    pub job: Option<String>,
    pub notes: Vec<Note>,
}

impl Call {
    pub async fn create(&self, new: NewSandbox, run_image_command: bool) -> Result<Creation> {
        let command = self.prepare_creation(&new, run_image_command)?;
        let (sandbox, created) = self.engine().create(&self.owner, new, &self.cancel).await?;
        Ok(self.finish_creation(sandbox, created, command).await)
    }

    /// All or none.
    pub async fn create_many(
        &self,
        new: NewSandbox,
        count: usize,
        run_image_command: bool,
    ) -> Result<Vec<Creation>> {
        let command = self.prepare_creation(&new, run_image_command)?;
        let sandboxes = self.engine().create_many(&self.owner, new, count, &self.cancel).await?;
        let finish = |sandbox| self.finish_creation(sandbox, true, command.clone());
        Ok(join_all(sandboxes.into_iter().map(finish)).await)
    }

    /// Returns the command to run in each new sandbox.
    fn prepare_creation(&self, new: &NewSandbox, has_command: bool) -> Result<Option<Vec<String>>> {
        let command = has_command.then(|| self.engine().image_command(&self.owner, new));
        new.from_snapshot.iter().for_each(|snapshot| self.set_subject(snapshot));
        command.transpose()
    }

    async fn finish_creation(
        &self,
        sandbox: Description,
        created: bool,
        command: Option<Vec<String>>,
    ) -> Creation {
        let id = &sandbox.record.id;
        self.add_affected([id]);
        // If it is reused, a rollback is for the next run to report as well.
        let reader = if created { NoticeReader::Tool } else { NoticeReader::Unconfirmed };
        let notices =
            self.engine().sandboxes.get(&self.owner, id).map(|it| it.take_notices(reader));
        let mut notes = notices.unwrap_or_default().notes;
        notes.extend(self.engine().unenforced_limits(&sandbox.record).into_iter().map(Note::from));
        let mut job = None;
        if let Some(argv) = command.filter(|_| created) {
            // The sandbox is there all the same, and may show what is wrong.
            match self.start_job(id, argv).await {
                Ok(started) => job = Some(started),
                Err(error) => {
                    notes.push(format!("its command did not start: {}", error.message).into())
                }
            }
        }
        Creation { sandbox, created, job, notes }
    }

    async fn start_job(&self, sandbox: &str, argv: Vec<String>) -> Result<String> {
        let (engine, line) = (self.engine(), argv.join(" "));
        let lease = engine.sandboxes.find(&self.owner, sandbox).await?.enter().await?;
        let work = JobKind::Command(Command { line, argv, keep_stdin: true, ..Command::default() });
        let (options, view) =
            (RunOptions { envs: Envs::new(), timeout: None }, Some(ReportOptions::raw(0, 0)));
        Ok(lease.run(&engine.images, work, options, view, &self.cancel).await?.job)
    }

    /// Lends `work` a new sandbox, which is destroyed while the result is on its way.
    pub async fn with_ephemeral<T, F: Future<Output = Result<T>>>(
        &self,
        new: NewSandbox,
        work: impl FnOnce(Lease) -> F,
    ) -> Result<T> {
        self.engine().with_ephemeral(&self.owner, new, &self.cancel, work).await
    }

    /// Wakes a sandbox, and keeps it running while the lease lives.
    pub async fn enter(&self, id_or_name: &str) -> Result<Lease> {
        self.find(id_or_name).await?.enter_or_rescue().await
    }

    /// Wakes nothing, and takes no notices.
    pub async fn list(
        &self,
        id_or_name: Option<&str>,
        filter: Filter,
        cursor: Option<&str>,
    ) -> Result<Page<Description>> {
        let sandboxes = &self.engine().sandboxes;
        let id = |name| sandboxes.get(&self.owner, name).map_or(name.into(), |it| it.id.clone());
        self.add_affected(&id_or_name.map(id));
        sandboxes.list(&self.owner, id_or_name, filter, cursor).await
    }

    /// As it is this moment, with no jobs unless it is hibernated. It waits for nothing.
    pub async fn inspect(&self, id_or_name: &str) -> Result<Description> {
        Ok(self.find(id_or_name).await?.description(Vec::new(), &self.engine().limits))
    }

    pub async fn record(&self, id_or_name: &str) -> Result<Record> {
        Ok(self.find(id_or_name).await?.record().clone())
    }

    pub fn records(&self, filter: &Filter) -> Vec<Record> {
        let matching = self.engine().sandboxes.matching(&self.owner, filter);
        matching.iter().map(|sandbox| sandbox.record().clone()).collect()
    }

    /// The longest life that a caller may ask for, in seconds.
    pub fn max_alive_time(&self) -> f64 {
        self.engine().limits.max_alive_time
    }

    /// What gives a sandbox the network that it would have had unasked.
    pub fn default_network(&self) -> NetworkRequest {
        let policy = self.engine().network.settings.default_policy();
        let (network, allow_hosts) = (Some(policy.mode), Some(policy.entries()));
        let allow_hosts = allow_hosts.filter(|_| policy.mode == NetworkMode::Allowlist);
        NetworkRequest { network, allow_hosts, deny_hosts: Some(Vec::new()) }
    }

    pub async fn update(
        &self,
        id_or_name: &str,
        update: Update,
    ) -> Result<(Description, Vec<Note>)> {
        self.engine().update(&*self.find(id_or_name).await?, update).await
    }

    /// Returns the port on the host, unless this closes it.
    pub async fn expose(&self, id_or_name: &str, port: u16, open: bool) -> Result<Option<u16>> {
        self.find(id_or_name).await?.expose(port, open).await
    }

    /// Later calls to the sandbox are told `cause`.
    pub async fn kill(&self, id_or_name: &str, cause: &str) -> Result<Vec<String>> {
        self.engine().sandboxes.kill(&[self.find(id_or_name).await?], cause).await
    }

    pub async fn kill_matching(&self, filter: &Filter, cause: &str) -> Result<Vec<String>> {
        let sandboxes = &self.engine().sandboxes;
        let killed = sandboxes.kill(&sandboxes.matching(&self.owner, filter), cause).await?;
        self.add_affected(&killed);
        Ok(killed)
    }

    /// Makes the sandbox this call's target.
    pub(super) async fn find(&self, id_or_name: &str) -> Result<Arc<Sandbox>> {
        let found = self.engine().sandboxes.find(&self.owner, id_or_name).await;
        self.set_target(found.as_ref().map_or(id_or_name, |sandbox| &sandbox.id));
        found
    }
}
