//! Commands for the operator: `doctor` and `stop`.

use std::process::ExitCode;

use anyhow::Result;
use nix::unistd::Pid;

use super::client::{self, Client};
use super::print;
use crate::api::control::ControlRequest;
use crate::api::control::{Check, Code, Error};
use crate::daemon::Layout;
use crate::util::pidfd::Pidfd;

pub async fn doctor(client: &Client, verify: bool) -> Result<ExitCode> {
    let verified = match verify {
        true => Some(client.ask::<Check>(&ControlRequest::Verify, None).await?),
        false => None,
    };
    let examined = client.ask::<Vec<Check>>(&ControlRequest::Doctor, None).await;
    let running = |layout: &Layout| {
        format!("running as user {}, at {}", layout.daemon_uid(), layout.mcp_socket().display())
    };
    let finding = examined.as_ref().map_err(Error::clone).and(client.layout().map(running));
    let finding = finding.map_err(Error::into_note);
    let mut healthy = true;
    for check in [Check { subject: "daemon".into(), finding, warning: false }]
        .into_iter()
        .chain(examined.unwrap_or_default())
        .chain(verified)
    {
        healthy &= check.finding.is_ok();
        let good = if check.warning { "warn" } else { "ok" };
        let (verdict, text) =
            check.finding.map_or_else(|note| ("FAIL", note.text), |text| (good, text));
        print(&format!("{verdict:4}  {:8} {text}\n", check.subject))?;
    }
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub async fn stop(client: &Client) -> Result<()> {
    let Some(connection) = client.connect().await? else { return print("no daemon is running\n") };
    let pid = connection.socket.peer_cred()?.pid().map(Pid::from_raw);
    let daemon = pid.and_then(|pid| Pidfd::open(pid).ok());
    connection.send(&ControlRequest::Stop, &[], None).await?;
    let answer =
        client::next(&connection).await.and_then(|event| client::result::<()>(event.message));
    let refused = answer.as_ref().is_err_and(|error| error.code == Code::Forbidden);
    if let Some(daemon) = daemon.filter(|_| !refused) {
        daemon.exited().await;
    }
    Ok(answer?)
}
