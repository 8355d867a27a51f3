//! Commands for the operator: `doctor` and `stop`.

use std::process::ExitCode;

use anyhow::Result;
use nix::unistd::Pid;

use super::client::{self, Client};
use super::print;
use crate::daemon::Layout;
use crate::daemon::control::Request;
use crate::engine::{Check, Code, Error};
use crate::runtime::Process;

pub async fn doctor(client: &Client) -> Result<ExitCode> {
    let examined = client.ask::<Vec<Check>>(&Request::Examine, None).await;
    let running = |layout: &Layout| {
        format!("running as user {}, at {}", layout.daemon_uid(), layout.mcp_socket().display())
    };
    let finding = examined.as_ref().map_err(Error::clone).and(client.layout().map(running));
    let finding = finding.map_err(|error| error.message);
    let mut healthy = true;
    for check in [Check { subject: "daemon".into(), finding, warning: false }]
        .into_iter()
        .chain(examined.unwrap_or_default())
    {
        healthy &= check.finding.is_ok();
        let good = if check.warning { "warn" } else { "ok" };
        let (verdict, text) = check.finding.map_or_else(|text| ("FAIL", text), |text| (good, text));
        print(&format!("{verdict:4}  {:8} {text}\n", check.subject))?;
    }
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub async fn stop(client: &Client) -> Result<()> {
    let Some(link) = client.connect().await? else { return print("no daemon is running\n") };
    let pid = link.socket.peer_cred()?.pid().map(Pid::from_raw);
    let daemon = pid.and_then(|pid| Process::open(pid).ok());
    link.send(&Request::Stop, &[], None).await?;
    let answer = client::next(&link).await.and_then(|event| client::result::<()>(event.message));
    let refused = answer.as_ref().is_err_and(|error| error.code == Code::Forbidden);
    if let Some(daemon) = daemon.filter(|_| !refused) {
        daemon.exited().await;
    }
    Ok(answer?)
}
