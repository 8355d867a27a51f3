//! Commits and builds that outlive the call that began them, since a model's client gives up after
//! a minute. A later call with the image's name takes up the wait.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Build, BuildReport, ImageName, ImageTask};
use crate::engine::{Code, Engine, Error, Owner, Result, Sandbox};
use crate::image;

const MAX_PER_OWNER: usize = 32;
const LOG_BYTES: usize = 8 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(4 * 3600);

pub enum Recipe {
    Sandbox(Arc<Sandbox>),
    Dockerfile(Build),
}

pub struct Progress {
    /// The end of what has been logged since the last call.
    pub log: String,
    /// None while it goes on.
    pub report: Option<BuildReport>,
}

#[derive(Default)]
pub struct Table {
    running: Mutex<HashMap<(Owner, String), Arc<Running>>>,
    owners: Mutex<HashMap<Owner, CancellationToken>>,
}

struct Running {
    build: Option<Build>,
    log: Mutex<VecDeque<u8>>,
    result: watch::Sender<Option<Result<BuildReport>>>,
    cancel: CancellationToken,
}

impl Table {
    pub fn has(&self, owner: &Owner, name: &str) -> bool {
        self.running.lock().contains_key(&(owner.clone(), name.into()))
    }
    pub fn cancel_all_of(&self, owner: &Owner) {
        self.running.lock().retain(|key, _| key.0 != *owner);
        self.owners.lock().remove(owner).inspect(|all| all.cancel());
    }

    /// It is cancelled when all of the owner's images are removed.
    pub fn until_removed(&self, owner: &Owner) -> CancellationToken {
        self.owners.lock().entry(owner.clone()).or_default().child_token()
    }
}

pub async fn within_time_limit<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(TIME_LIMIT, work).await.unwrap_or_else(|_| {
        let hours = TIME_LIMIT.as_secs() / 3600;
        Err(Code::LimitExceeded.because(format!("it took over {hours} hours; shorten it")))
    })
}

impl Engine {
    /// Starts making an image of the owner's own, in place of any of this name that is being made.
    /// Without a recipe, or with the same Dockerfile, this waits for that one.
    pub async fn create_image(
        self: &Arc<Self>,
        owner: &Owner,
        name: String,
        recipe: Option<Recipe>,
        wait: Duration,
    ) -> Result<Progress> {
        image::check_name(&name)?;
        let key = (owner.clone(), name);
        let running = self.find_or_start(&key, recipe)?;
        let _ = timeout(wait, running.result.subscribe().wait_for(Option::is_some)).await;
        let result = running.result.borrow().clone();
        if result.is_some() {
            self.images.background.running.lock().retain(|_, other| !Arc::ptr_eq(other, &running));
        }
        let log = Vec::from(std::mem::take(&mut *running.log.lock()));
        Ok(Progress { log: String::from_utf8_lossy(&log).into(), report: result.transpose()? })
    }

    fn find_or_start(
        self: &Arc<Self>,
        key: &(Owner, String),
        recipe: Option<Recipe>,
    ) -> Result<Arc<Running>> {
        let mut table = self.images.background.running.lock();
        let build = match &recipe {
            Some(Recipe::Dockerfile(build)) => Some(build.clone()),
            _ => None,
        };
        let is_same = |it: &Running| build.is_some() && it.build == build && !it.has_ended();
        let recipe = match (table.get(key), recipe) {
            (Some(running), None) => return Ok(running.clone()),
            (Some(running), _) if is_same(running) => return Ok(running.clone()),
            (_, Some(recipe)) => recipe,
            (None, None) => {
                return Err(Code::NotFound.because(
                    "no image of that name is being made; give a sandbox_id or a dockerfile",
                ));
            }
        };
        table.remove(key).inspect(|replaced| replaced.cancel.cancel());
        let count =
            |table: &HashMap<(Owner, String), _>| table.keys().filter(|it| it.0 == key.0).count();
        if count(&table) >= MAX_PER_OWNER {
            table.retain(|(owner, _), running| *owner != key.0 || !running.has_ended());
        }
        if count(&table) >= MAX_PER_OWNER {
            let message = format!("you are making {MAX_PER_OWNER} images; wait for one");
            return Err(Code::Unavailable.because(message));
        }
        let ((log, result), cancel) =
            (Default::default(), self.images.background.until_removed(&key.0));
        let running = Arc::new(Running { build, log, result, cancel });
        table.insert(key.clone(), running.clone());
        tokio::spawn(running.clone().run(self.clone(), key.clone(), recipe));
        Ok(running)
    }
}

impl Running {
    fn has_ended(&self) -> bool {
        self.result.borrow().is_some()
    }

    async fn run(
        self: Arc<Self>,
        engine: Arc<Engine>,
        (owner, name): (Owner, String),
        recipe: Recipe,
    ) {
        let (target, running) = (ImageName { name, is_shared: false }, self.clone());
        let work = move |task: &ImageTask| match recipe {
            Recipe::Sandbox(sandbox) => task.commit(&sandbox).map(BuildReport::Built),
            Recipe::Dockerfile(build) => running.build(task, &build),
        };
        let done = within_time_limit(ImageTask::run(&engine, &owner, target, &self.cancel, work));
        self.result.send_replace(Some(done.await));
    }

    fn build(&self, task: &ImageTask, build: &Build) -> Result<BuildReport> {
        let log = |bytes: &[u8]| {
            let mut log = self.log.lock();
            log.extend(bytes);
            let excess = log.len().saturating_sub(LOG_BYTES);
            log.drain(..excess);
        };
        let missing = match task.build(build, None, &log)? {
            BuildReport::Needs(missing) => missing,
            report => return Ok(report),
        };
        for reference in missing {
            log(format!("pulling {reference}\n").as_bytes());
            task.pull(&reference, None)
                .map_err(|error: Error| error.context(format_args!("cannot pull {reference:?}")))?;
        }
        task.build(build, None, &log)
    }
}
