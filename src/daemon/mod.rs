//! The daemon: start-up, the lock, listeners, who the caller is, and shutdown.

mod config;

mod layout;
mod listener;
mod log;
mod scope;

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage, setrlimit};
use nix::sys::stat::{Mode, umask};
use nix::sys::time::TimeValLike;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::api::{HttpApi, HttpEndpoint, console, control, e2b, http, mcp};
use crate::engine::{self, Engine, Member, RuntimeSettings, Shares};
use crate::service::{self, Protocol, Service};
use config::Config;
use listener::Listener;

pub use crate::engine::{confine_helper, link_helper, mount_helper};
pub use layout::Layout;

/// How long calls that the shutdown has ended get to deliver their answers.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(50);

const HTTP_ENDPOINTS: &[HttpEndpoint] = &[mcp::http::ENDPOINT];

/// What the command line and the environment say.
#[derive(Clone)]
pub struct Options {
    pub state_dir: Option<PathBuf>,
    pub config: Option<PathBuf>,
    pub runsc: Option<PathBuf>,
}

impl Options {
    /// The variables that give another process these options.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let all = [
            ("CRYOBOX_STATE_DIR", &self.state_dir),
            ("CRYOBOX_CONFIG", &self.config),
            ("CRYOBOX_RUNSC", &self.runsc),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?)))
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "another daemon is using this state folder; stop it with `cryobox stop`, or choose another \
     folder"
)]
pub struct AlreadyRunning;

/// Serves until SIGTERM, SIGINT or `cryobox stop`.
pub async fn serve(options: Options, http_address: Option<String>) -> Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    crate::util::allocator::keep_buffers();
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let layout = Layout::new(options.state_dir.as_deref())?;
    let config = options.config.as_deref().or(layout.config());
    let config = config.map(|path| Config::load(path, nix::unistd::geteuid().is_root()));
    let mut config = config.transpose()?.unwrap_or_default();
    let mut http_settings = std::mem::take(&mut config.http);
    http_settings.listen = http_address.or(http_settings.listen);
    http_settings.address()?;
    layout.create()?;
    let _lock = lock(&layout)?;
    let stop = stop_on_signals()?;

    let group = config.socket_group();
    let folders = http::Folders { public: layout.public(), private: layout.private() };
    let mut http = http::Listener::open(http_settings, folders).await?;
    // A host of a cluster may be waiting for its database.
    let gives_up = if config.cluster.is_some() { stop.clone() } else { CancellationToken::new() };
    let open = Engine::open(settings(&layout, config, options.runsc)?);
    let Some(engine) = gives_up.run_until_cancelled(open).await.transpose()? else { return Ok(()) };
    let (downloads, audit_log, link_key) =
        (layout.downloads(), layout.audit_log(), layout.link_key());
    let service =
        Service::open(engine.clone(), service::Settings { downloads, audit_log, link_key })?;
    let dispatcher = http.mount(service.clone(), HTTP_ENDPOINTS, http_apis(&service)).await?;
    tokio::spawn(serve_relayed(service.clone(), dispatcher.clone()));
    fs::write(layout.pid_file(), format!("{}\n", std::process::id()))?;
    let mcp = Listener::bind(layout.mcp_socket(), group)?;
    let control = Listener::bind(layout.control_socket(), group)?;
    tracing::info!(socket = %layout.mcp_socket().display(), version = env!("CARGO_PKG_VERSION"), "serving");
    notify(NotifyState::Ready);

    let serve_mcp = mcp.serve(
        |stream, owner, budget| mcp::socket::serve(stream, budget, service.clone(), owner),
        mcp::refusal,
    );
    let serve_control = control.serve(
        |stream, owner, budget| {
            control::serve(stream, budget, service.clone(), owner, stop.clone())
        },
        control::refusal,
    );
    tokio::spawn(log::rotate_periodically(layout.log()));
    tokio::spawn(trim_periodically());
    let stopped = async {
        stop.cancelled().await;
        tracing::info!("stopping");
        notify(NotifyState::Stopping);
        // Meanwhile it goes on serving, so that calls follow their sandboxes.
        OptionFuture::from(engine.cluster().map(Member::move_out)).await
    };
    tokio::select! {
        biased;
        _ = stopped => {}
        // HTTP is polled first, so that its address is known before any call asks for it.
        _ = async { tokio::join!(http.serve(dispatcher), serve_mcp, serve_control) } => {}
    }

    let closed = engine.close().await;
    tokio::time::sleep(SHUTDOWN_GRACE).await;
    let _ = fs::remove_file(layout.pid_file());
    closed.map_err(|error| anyhow::anyhow!(error.message))
}

/// Hands each request that another host passes on to its API.
async fn serve_relayed(service: Arc<Service>, dispatcher: Arc<http::Dispatcher>) {
    while let Some(mut stream) = service.next_relayed().await {
        let (service, dispatcher) = (service.clone(), dispatcher.clone());
        tokio::spawn(async move {
            match stream.incoming.receive().await? {
                Protocol::Tool => mcp::tools::serve_relayed(service, stream).await,
                Protocol::Control => control::serve_relayed(service, stream).await,
                Protocol::Http => http::serve_relayed(dispatcher, stream).await,
            }
        });
    }
}

/// The APIs that check their own requests, in the order in which they are asked.
fn http_apis(service: &Arc<Service>) -> Vec<Arc<dyn HttpApi>> {
    vec![Arc::new(console::Console::new(service.clone())), Arc::new(e2b::E2b::new(service.clone()))]
}

/// Tells systemd, if it started us.
fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

fn lock(layout: &Layout) -> Result<File> {
    let file = File::create(layout.private().join("lock"))
        .context("cannot open the state folder's lock")?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(AlreadyRunning.into()),
        Err(TryLockError::Error(error)) => Err(error).context("cannot lock the state folder"),
    }
}

fn stop_on_signals() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signals.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

fn settings(layout: &Layout, config: Config, runsc: Option<PathBuf>) -> Result<engine::Settings> {
    // runsc refuses paths that pass through a symlink.
    let (state, run_dir) =
        (layout.private().canonicalize()?, layout.instances_dir().canonicalize()?);
    let is_service = layout.is_service();
    let shares = config
        .shares
        .iter()
        .map(|(token, it)| (token.clone(), Shares::new(it.clone(), is_service)));
    Ok(engine::Settings {
        shares: shares.collect(),
        runtime: RuntimeSettings {
            state,
            run_dir,
            runsc,
            directfs: config.directfs,
            is_service,
            storage: config.storage,
            unpacked_mb: config.unpacked_mb,
        },
        hibernate_after: config.hibernate_after(),
        autosave: config.autosave,
        pool: config.pool(),
        min_free_memory_mb: config.min_free_memory_mb,
        default_image: config.default_image,
        limits: config.limits,
        network: config.network,
        cluster: config.cluster,
    })
}

/// Returns freed memory to the kernel. It skips an idle daemon, since trimming costs CPU.
async fn trim_periodically() {
    const WORK_MS: i64 = 100;
    let cpu_ms = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF);
        usage.map_or(0, |it| (it.user_time() + it.system_time()).num_milliseconds())
    };
    let mut last = 0;
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        if cpu_ms() - last >= WORK_MS {
            crate::util::allocator::trim();
            last = cpu_ms();
        }
    }
}
