//! Keeps a guest's `connect` waiting until the gateway knows whether it should succeed.
//!
//! A handshake starts with a SYN, and ends when it is refused or when the listener has accepted its
//! connection. No policy rests on this: a connection that the listener accepts before its SYN was
//! seen is checked like any other, and a refusal is then a reset.

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::syn::{PacketSockets, Syn};

/// A guest that has not completed a handshake by then has given up, or is paused.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(100);

/// The pending handshakes of one link.
pub struct Handshakes {
    packets: PacketSockets,
    /// By the guest's port and the destination.
    pending: Mutex<HashMap<(u16, SocketAddrV4), Pending>>,
    /// The number of live `EarlyRelease`s.
    early_releases: AtomicUsize,
}

/// While this lives, every SYN is released without waiting for its verdict.
pub struct EarlyRelease(Arc<Handshakes>);

struct Pending {
    syn: Syn,
    is_released: bool,
    accepted: oneshot::Sender<TcpStream>,
}

/// Dropping it refuses the connection, unless it has been completed.
pub struct Handshake {
    pub destination: SocketAddrV4,
    all: Arc<Handshakes>,
    /// None if the connection was accepted before its SYN was seen.
    syn: Option<Syn>,
    accepted: oneshot::Receiver<TcpStream>,
}

impl Handshakes {
    pub fn new(packets: PacketSockets) -> Arc<Self> {
        Arc::new(Self { packets, pending: Mutex::default(), early_releases: AtomicUsize::new(0) })
    }

    /// Waits for the guest to start one.
    pub async fn next(self: &Arc<Self>) -> Handshake {
        loop {
            if self.packets.readable().await.is_err() {
                sleep(RETRY).await;
            } else if let Some(handshake) = self.read() {
                return handshake;
            }
        }
    }

    /// Gives a connection to the handshake that waits for it. Returns a new one if none does.
    pub fn match_connection(
        self: &Arc<Self>,
        stream: TcpStream,
        source_port: u16,
        destination: SocketAddrV4,
    ) -> Option<Handshake> {
        let mut pending = self.pending.lock();
        // The redirect changes the source port if it is in use for another destination.
        let waiting = pending.remove(&(source_port, destination)).or_else(|| {
            let mut alike = pending.extract_if(|key, it| key.1 == destination && it.is_released);
            alike.next().map(|(_, it)| it)
        });
        if let Some(waiting) = waiting {
            let _ = waiting.accepted.send(stream);
            return None;
        }
        let (sender, accepted) = oneshot::channel();
        let _ = sender.send(stream);
        Some(Handshake { destination, all: self.clone(), syn: None, accepted })
    }

    /// Whether any handshake is pending, including a SYN that has not been read yet.
    pub fn any(&self) -> bool {
        let pending = self.pending.lock();
        !pending.is_empty() || self.packets.has_unread()
    }

    pub fn release_early(self: Arc<Self>) -> EarlyRelease {
        self.early_releases.fetch_add(1, Ordering::SeqCst);
        self.pending.lock().values_mut().for_each(|pending| pending.release(&self.packets));
        EarlyRelease(self)
    }

    fn read(self: &Arc<Self>) -> Option<Handshake> {
        // Locked first, so that `any` cannot miss a SYN on its way from the socket to the table.
        let mut pending = self.pending.lock();
        let syn = self.packets.read()?;
        let (key, sequence) = (key(&syn), syn.sequence());
        if let Some(known) = pending.get(&key).filter(|known| known.syn.sequence() == sequence) {
            if known.is_released {
                self.packets.release(&syn);
            }
            return None;
        }
        let (sender, accepted) = oneshot::channel();
        let mut new = Pending { syn: syn.clone(), is_released: false, accepted: sender };
        if self.early_releases.load(Ordering::SeqCst) > 0 {
            new.release(&self.packets);
        }
        pending.insert(key, new);
        Some(Handshake { destination: key.1, all: self.clone(), syn: Some(syn), accepted })
    }
}

impl Pending {
    fn release(&mut self, packets: &PacketSockets) {
        self.is_released = true;
        packets.release(&self.syn);
    }
}

impl Drop for EarlyRelease {
    fn drop(&mut self) {
        self.0.early_releases.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Handshake {
    /// Lets the guest's `connect` succeed. None if it no longer waits.
    pub async fn complete(mut self) -> Option<TcpStream> {
        if let Some(syn) = &self.syn
            && let Some(pending) = self.all.pending.lock().get_mut(&key(syn))
            && pending.syn.sequence() == syn.sequence()
        {
            pending.release(&self.all.packets);
        }
        timeout(COMPLETION_TIMEOUT, &mut self.accepted).await.ok()?.ok()
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        let Some(syn) = &self.syn else { return };
        self.accepted.close();
        let (mut pending, key) = (self.all.pending.lock(), key(syn));
        // An entry that is still awaited belongs to a later attempt from the same port.
        if pending.get(&key).is_some_and(|it| it.accepted.is_closed())
            && pending.remove(&key).is_some_and(|it| !it.is_released)
        {
            self.all.packets.refuse(syn);
        }
    }
}

fn key(syn: &Syn) -> (u16, SocketAddrV4) {
    (syn.source_port(), syn.destination())
}
