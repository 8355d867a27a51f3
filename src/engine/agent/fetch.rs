//! Uploads whose data comes from a URL, under the sandbox's network policy.

use std::io::{self, Read};
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use url::Url;

use crate::engine::{Code, Error, Lease, Owner, Result, Upload, UploadKind};
use crate::network::{Failure, Fetched, Gateway};
use crate::util::quota::KeyedSemaphore;
use crate::wire::Note;

/// For each owner. Each takes one of the daemon's threads, and cannot be cancelled.
const MAX_FETCHES: usize = 64;

pub struct Fetches {
    slots: KeyedSemaphore<Owner>,
    max_mb: u64,
}

impl Fetches {
    pub(in crate::engine) fn new(max_mb: u64) -> Self {
        Self { slots: KeyedSemaphore::new(MAX_FETCHES), max_mb }
    }

    /// Something to upload, which is fetched as it is read.
    pub fn prepare(&self, lease: &Lease, url: &str) -> Result<Upload> {
        let url = Url::parse(url).map_err(|error| {
            Code::InvalidArgument.because(format!("file is not a valid URL ({error}); correct it"))
        })?;
        let last =
            url.path_segments().and_then(|mut segments| segments.next_back()).unwrap_or_default();
        let name = percent_decode_str(last).decode_utf8_lossy().replace(['/', '\0'], "_");
        let name = if name.trim_matches('.').is_empty() { "download".into() } else { name };
        let max_mb = self.max_mb.min(lease.sandbox.record().config.disk_mb);
        let gateway = lease.sandbox.gateway().clone();
        let slots = self.slots.of(&lease.sandbox.owner);
        let data =
            Box::new(LazyFetch { gateway, slots, url, max_bytes: max_mb << 20, fetched: None });
        Ok(Upload { kind: UploadKind::File { name, executable: false }, data })
    }
}

/// Connects at the first read, so that a list of URLs has one connection at a time.
struct LazyFetch {
    gateway: Arc<Gateway>,
    url: Url,
    max_bytes: u64,
    slots: Arc<Semaphore>,
    fetched: Option<(Fetched, OwnedSemaphorePermit)>,
}

impl Read for LazyFetch {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some((fetched, _)) = &mut self.fetched {
            return fetched.read(buffer);
        }
        let start = || {
            let crowded =
                format!("you are fetching {MAX_FETCHES} URLs already; wait for one to end");
            let permit = self.slots.clone().try_acquire_owned().or(Err(Failure::Other(crowded)))?;
            Ok::<_, Failure>((self.gateway.fetch(&self.url, self.max_bytes)?, permit))
        };
        self.fetched.insert(start().map_err(io::Error::other)?).0.read(buffer)
    }
}

impl From<&Failure> for Error {
    fn from(failure: &Failure) -> Self {
        let code = match failure {
            Failure::Denied(Note { text, remedy }) => {
                return Self { remedy: *remedy, ..Code::Forbidden.because(text) };
            }
            Failure::NotFound(_) => Code::NotFound,
            Failure::TooLarge(_) => Code::LimitExceeded,
            Failure::Other(_) => Code::Unavailable,
        };
        code.because(failure.to_string())
    }
}
