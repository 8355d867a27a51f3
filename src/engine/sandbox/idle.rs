//! Notices when a sandbox's live jobs have done nothing for a while.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::engine::agent::channel::Channel;
use crate::network::Gateway;
use crate::wire::{Activity, AgentRequest};

const SAMPLES: u32 = 4;
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// gVisor samples CPU time in ticks, so a process that only polls is charged a few by chance.
const CPU_NOISE: Duration = Duration::from_millis(20);

/// Returns once the jobs are all servers, and have for `period` written nothing, started no
/// process, had no connection, and used under a hundredth of a core.
pub async fn quiet_for(period: Duration, channel: Arc<Channel>, gateway: Arc<Gateway>) {
    let mut start: Option<(Instant, Activity)> = None;
    loop {
        let now = channel.ask::<Activity>(&AgentRequest::Activity).await.ok();
        let now = now.filter(|now| now.only_servers && gateway.connection_count() == 0);
        let is_quiet = |(_, then): &(Instant, Activity)| {
            now.is_some_and(|now| {
                let cpu = Duration::from_millis(now.cpu_ms.abs_diff(then.cpu_ms));
                !now.bounded
                    && now.fingerprint == then.fingerprint
                    && cpu <= CPU_NOISE + period / 100
            })
        };
        match start.filter(is_quiet) {
            Some((since, _)) if since.elapsed() >= period => return,
            Some(_) => {}
            None => start = now.map(|now| (Instant::now(), now)),
        }
        sleep((period / SAMPLES).max(MIN_INTERVAL)).await;
    }
}
