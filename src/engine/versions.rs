//! Finds the versions of an image's languages, by asking their programs in a sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Engine, ImageInfo, NewSandbox, Owner};
use crate::wire::Status;

/// By the language's name.
pub type Versions = BTreeMap<String, String>;

impl Engine {
    /// Empty if no sandbox can be had just now. An answer is kept for as long as the daemon runs.
    pub async fn versions(self: &Arc<Self>, owner: &Owner, image: &ImageInfo) -> Versions {
        if let Some(known) = self.known_versions.lock().await.get(&image.digest) {
            return known.clone();
        }
        let ask = |language: &crate::wire::Language| {
            format!("echo {language} $({} 2>&1 | head -n 1) &\n", language.version_command())
        };
        let line = image.languages.iter().map(ask).chain(["wait".into()]).collect();
        let new = NewSandbox { image: Some(image.name.clone()), ..NewSandbox::default() };
        let run = self
            .with_throwaway(owner, new, |lease| async move { self.run_own(&lease, line).await });
        let Some(report) = run.await.ok().filter(|report| report.status == Status::Ok) else {
            return Versions::new();
        };
        let versions: Versions = report.stdout.lines().filter_map(parse).collect();
        self.known_versions.lock().await.insert(image.digest.clone(), versions.clone());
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
