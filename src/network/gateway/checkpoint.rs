//! Keeps checkpoints and a guest's connections from harming each other.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use super::{Connection, ConnectionGuard, Gateway};
use crate::network::handshake::{EarlyRelease, Handshakes};

/// A connection whose far end has closed is taken for abandoned after this long in silence.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);

/// While this lives, the guest's new connections wait.
pub struct ConnectionHold(watch::Sender<usize>);

impl Gateway {
    /// None if the guest has a connection that a checkpoint would damage, or is setting one up.
    ///
    /// An older gVisor's checkpoint also damages a `connect` that is waiting for a `ConnectionHold`
    /// to be dropped. So ask again once the guest is paused, and save only if that succeeds too.
    pub fn hold_connections(&self) -> Option<ConnectionHold> {
        let state = self.state();
        let is_abandoned = |connection: &Connection| {
            connection.half_closed_and_quiet.is_some_and(|it| it.elapsed() >= ABANDONED_AFTER)
        };
        let is_clear = state.connections.values().all(is_abandoned)
            && state.tunnels.values().all(oneshot::Sender::is_closed)
            && !state.handshakes.iter().filter_map(Weak::upgrade).any(|it| it.any());
        is_clear.then(|| {
            self.holds.send_modify(|count| *count += 1);
            ConnectionHold(self.holds.clone())
        })
    }

    /// The result must be kept during every checkpoint, since an older gVisor cannot save a guest
    /// whose `connect` is unanswered. Such a `connect` succeeds now, and any refusal is a reset.
    #[must_use]
    pub fn release_syns(&self) -> Vec<EarlyRelease> {
        let state = self.state();
        state.handshakes.iter().filter_map(Weak::upgrade).map(Handshakes::release_early).collect()
    }

    pub(in crate::network) async fn wait_for_holds(&self) {
        let _ = self.holds.subscribe().wait_for(|&count| count == 0).await;
    }

    pub(in crate::network) fn watch_handshakes(&self, handshakes: &Arc<Handshakes>) {
        let known = &mut self.state().handshakes;
        known.retain(|it| it.strong_count() > 0);
        known.push(Arc::downgrade(handshakes));
    }
}

impl ConnectionGuard {
    /// The far end has closed, and the guest has been sent all that came before.
    pub(in crate::network) fn half_close(&self) {
        if let Some(connection) = self.gateway.state().connections.get_mut(&self.id) {
            connection.half_closed_and_quiet = Some(Instant::now());
        }
    }

    /// The guest has sent something.
    pub(in crate::network) fn touch(&self) {
        if let Some(connection) = self.gateway.state().connections.get_mut(&self.id) {
            connection.half_closed_and_quiet.iter_mut().for_each(|since| *since = Instant::now());
        }
    }
}

impl Drop for ConnectionHold {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::network::{Network, Policy};

    #[tokio::test]
    async fn a_hold_needs_every_connection_to_be_abandoned_and_keeps_new_ones_waiting() {
        let network = Network::new(Default::default(), Default::default()).unwrap();
        let gateway = Gateway::new(network, "a".into(), Policy::default());
        let is_clear = || gateway.hold_connections().is_some();
        let tunnel = gateway.expect_tunnel();
        assert!(!is_clear());
        drop(tunnel);

        let guard = gateway.admit(CancellationToken::new()).unwrap();
        let let_time_pass = || {
            for connection in gateway.state().connections.values_mut() {
                connection.half_closed_and_quiet.iter_mut().for_each(|it| *it -= ABANDONED_AFTER);
            }
        };
        let_time_pass();
        assert!(!is_clear());
        for event in [ConnectionGuard::half_close, ConnectionGuard::touch] {
            event(&guard);
            assert!(!is_clear());
            let_time_pass();
            assert!(is_clear());
        }

        let holds = [(); 2].map(|()| gateway.hold_connections().unwrap());
        let mut waiting = gateway.wait_for_holds().boxed();
        for hold in holds {
            assert!((&mut waiting).now_or_never().is_none());
            drop(hold);
        }
        assert!(waiting.now_or_never().is_some());
    }
}
