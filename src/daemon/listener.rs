//! A unix socket that only the daemon's user, root and one group can connect to.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, listen, socket,
};
use nix::unistd::Gid;
use tokio::net::{UnixListener, UnixStream};

use crate::engine::{Code, Error, Owner};
use crate::util::quota::{ByteBudget, KeyedSemaphore};

/// For each user, so that one cannot use up the daemon's descriptors.
const MAX_CONNECTIONS: usize = 2048;

pub struct Listener {
    path: PathBuf,
    socket: UnixListener,
}

impl Listener {
    pub fn bind(path: PathBuf, group: Option<Gid>) -> Result<Self> {
        let open = || {
            // We hold the lock, so a socket that is there is a dead daemon's.
            let _ = fs::remove_file(&path);
            let fd = socket(
                AddressFamily::Unix,
                SockType::Stream,
                SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
                None,
            )?;
            bind(fd.as_raw_fd(), &UnixAddr::new(&path)?)?;
            // Nobody can connect before `listen`, and by then the permissions are right.
            chown(&path, None, group.map(Gid::as_raw))?;
            fs::set_permissions(
                &path,
                Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }),
            )?;
            listen(&fd, Backlog::MAXCONN)?;
            anyhow::Ok(UnixListener::from_std(fd.into())?)
        };
        Ok(Self { socket: open().with_context(|| format!("cannot listen on {path:?}"))?, path })
    }

    /// Gives each connection a task, with the peer's uid as its owner. A connection over the limit
    /// is sent the message that `refusal` builds.
    pub async fn serve<F: Future<Output = ()> + Send + 'static>(
        self,
        handle: impl Fn(UnixStream, Owner, ByteBudget) -> F,
        refusal: fn(&Error) -> Vec<u8>,
    ) {
        let (slots, mut budgets) =
            (KeyedSemaphore::new(MAX_CONNECTIONS), HashMap::<_, ByteBudget>::new());
        let refusal = refusal(&Code::Unavailable.because(format!(
            "you have {MAX_CONNECTIONS} connections to this socket; close some, and try again"
        )));
        loop {
            let accepted = self.socket.accept().await;
            let (uid, stream) =
                match accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream))) {
                    Ok(caller) => caller,
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                };
            let Ok(slot) = slots.of(&uid).try_acquire_owned() else {
                let _ = stream.into_std().and_then(|mut stream| stream.write(&refusal));
                continue;
            };
            let connection =
                handle(stream, Owner::Uid(uid), budgets.entry(uid).or_default().clone());
            tokio::spawn(async move { drop((connection.await, slot)) });
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
