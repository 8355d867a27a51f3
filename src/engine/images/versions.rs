//! Finds the versions of an image's languages, by asking their programs in a sandbox.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::engine::{Engine, ImageInfo, NewSandbox, Owner};
use crate::wire::Status;

/// By the language's name.
pub type Versions = BTreeMap<String, String>;

/// By the image's digest.
pub type Cache = Mutex<HashMap<String, Versions>>;

impl ImageInfo {
    /// Empty if no sandbox can be had just now. An answer is kept for as long as the daemon runs.
    pub async fn versions(&self, engine: &Arc<Engine>, owner: &Owner) -> Versions {
        let cache = &engine.images.versions;
        if let Some(known) = cache.lock().get(&self.digest) {
            return known.clone();
        }
        if self.languages.is_empty() {
            return Versions::new();
        }
        let ask = |language: &crate::wire::Language| {
            format!("echo {language} $({} 2>&1 | head -n 1) &\n", language.version_command())
        };
        let line = self.languages.iter().map(ask).chain(["wait".into()]).collect();
        let new = NewSandbox { image: Some(self.name.clone()), ..NewSandbox::default() };
        let cancel = Default::default();
        let run = engine.with_ephemeral(owner, new, &cancel, |lease| async move {
            lease.run_internal(line).await
        });
        let Some(report) = run.await.ok().filter(|report| report.status == Status::Ok) else {
            return Versions::new();
        };
        let versions: Versions = report.stdout.lines().filter_map(parse).collect();
        cache.lock().insert(self.digest.clone(), versions.clone());
        versions
    }
}

/// The language's name, and the first dotted number after it.
fn parse(line: &str) -> Option<(String, String)> {
    let (language, rest) = line.split_once(' ')?;
    let mut numbers = rest
        .split(|c: char| !c.is_ascii_digit() && c != '.')
        .map(|number| number.trim_matches('.'));
    Some((language.into(), numbers.find(|number| number.contains('.'))?.into()))
}
