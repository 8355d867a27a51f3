//! A daemon with a state folder of its own. When dropped, it fails the test if anything is left.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::images::share_images;
use super::{Client, Sandbox, StateDisk, eventually, host};

pub const CRYOBOX: &str = env!("CARGO_BIN_EXE_cryobox");
const COLD: &str = "pool_size = 0\ntemplates = false\nspares = 0\n";
pub(super) const SHARED_IMAGES: &str = "/var/cache/cryobox-test/private/images";

/// Spares each daemon finding out for itself that this host can wake a sandbox.
const SHARED_WAKES: &str = "/var/cache/cryobox-test/private/wakes";

/// The storage that the runsc under test gets by default, unless `CRYOBOX_TEST_STORAGE` names one.
fn default_storage() -> &'static str {
    static STORAGE: LazyLock<String> = LazyLock::new(|| {
        let default = if has_current_runsc() { "host" } else { "overlay" };
        std::env::var("CRYOBOX_TEST_STORAGE").unwrap_or(default.into())
    });
    &STORAGE
}

pub fn has_current_runsc() -> bool {
    let flags = Command::new(Daemon::runsc()).arg("flags").output().unwrap();
    String::from_utf8_lossy(&[flags.stdout, flags.stderr].concat())
        .contains("allow-live-tcp-migration")
}

/// The root of one of the images that scripts/test.sh has imported.
pub fn shared_root(image: &str) -> PathBuf {
    let digest = fs::read_link(Path::new(SHARED_IMAGES).join("names").join(image)).unwrap();
    Path::new(SHARED_IMAGES).join("roots").join(digest).join("rootfs")
}

#[derive(Clone, Copy, Default)]
pub struct Setup<'a> {
    pub config: &'a str,
    /// Start with no images, rather than sharing those that scripts/test.sh has imported. A test
    /// that builds, commits, pulls or imports an image must.
    pub own_images: bool,
    /// A shell script to run as runsc. `$RUNSC` is the real one.
    pub runsc_wrapper: Option<&'a str>,
    /// Leave it to the first client to start the daemon.
    pub on_demand: bool,
    /// Be this ordinary user, with a home folder and no settings.
    pub user: Option<u32>,
    /// Keep things ready, as a daemon does by default. Most tests spare themselves the cost.
    pub warm: bool,
    /// Give the state folder a file system of its own, of this size.
    pub disk_mb: Option<u64>,
    /// For a test of one kind of storage. Naming it also spares the daemon its probe.
    pub storage: Option<&'a str>,
}

pub struct Daemon {
    /// Before the folder, so that it is dropped first.
    pub disk: Option<StateDisk>,
    folder: TempDir,
    pub state: PathBuf,
    runsc: Option<PathBuf>,
    user: Option<u32>,
    storage: String,
    child: Mutex<Option<Child>>,
    errors_expected: AtomicBool,
}

impl Daemon {
    pub fn start() -> Self {
        Self::with(Setup::default())
    }

    pub fn configured(config: &str) -> Self {
        Self::with(Setup { config, ..Setup::default() })
    }

    pub fn on_storage(storage: &str, config: &str) -> Self {
        Self::with(Setup { config, storage: Some(storage), ..Setup::default() })
    }

    pub fn warm(config: &str) -> Self {
        Self::with(Setup { config, warm: true, ..Setup::default() })
    }

    pub fn with(setup: Setup) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "these tests need root: run scripts/test.sh");
        assert!(
            Path::new(SHARED_IMAGES).is_dir(),
            "the test images are missing: run scripts/test.sh"
        );
        // From here on, this thread and all that it starts have a network with no way out.
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        super::shell("ip link set lo up");
        let folder = tempfile::Builder::new().prefix("cryobox-").tempdir_in("/var/tmp").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        let (mut state, mut config) =
            (folder.path().join("state"), folder.path().join("config.toml"));
        let mut disk = None;
        if let Some(user) = setup.user {
            std::os::unix::fs::chown(&folder, Some(user), Some(user)).unwrap();
            state = folder.path().join(".local/state/cryobox");
            config = folder.path().join(".config/cryobox/config.toml");
            fs::create_dir_all(config.parent().unwrap()).unwrap();
        } else {
            fs::create_dir(&state).unwrap();
            disk = setup.disk_mb.map(|size| StateDisk::mount(&state, size));
            fs::DirBuilder::new().mode(0o700).create(state.join("private")).unwrap();
            if setup.runsc_wrapper.is_none() {
                fs::create_dir_all(SHARED_WAKES).unwrap();
                symlink(SHARED_WAKES, state.join("private/wakes")).unwrap();
            }
        }
        if !setup.own_images {
            share_images(&folder.path().join("images"), &state);
        }
        // Tests that need every language ask for `full` by name.
        let default = if setup.own_images { "" } else { "default_image = \"python\"" };
        let cold = if setup.warm { "" } else { COLD };
        let storage =
            setup.storage.unwrap_or(setup.user.map_or(default_storage(), |_| "auto")).to_owned();
        // An earlier release does not know the setting.
        let named =
            if storage == "auto" { String::new() } else { format!("storage = {storage:?}") };
        fs::write(config, format!("{default}\n{named}\n{cold}{}", setup.config)).unwrap();
        let runsc = setup.runsc_wrapper.map(|script| {
            let path = folder.path().join("runsc-wrapper");
            let script = format!("#!/bin/sh\nRUNSC={:?}\n{script}\n", Self::runsc());
            // Written by a child, since a file that any of our forks holds open cannot be run.
            let mut write = Command::new("sh");
            write.args(["-c", r#"printf %s "$1" >"$2" && chmod +x "$2""#, "-", &script]).arg(&path);
            assert!(write.status().unwrap().success());
            path
        });
        let daemon = Self {
            disk,
            folder,
            state,
            runsc,
            user: setup.user,
            storage,
            child: Mutex::default(),
            errors_expected: false.into(),
        };
        if !setup.on_demand {
            daemon.serve();
        }
        daemon
    }

    /// The runsc under test.
    pub fn runsc() -> String {
        std::env::var("CRYOBOX_RUNSC").unwrap_or("runsc".into())
    }

    pub fn serve(&self) {
        self.serve_with(self.command(&["serve"]));
    }

    /// Starts the daemon by a command of the test's own.
    pub fn serve_with(&self, mut command: Command) {
        let log =
            File::options().append(true).create(true).open(self.state.join("daemon.log")).unwrap();
        let child = command.env("HOST_SECRET", "host-only").stderr(log).spawn().unwrap();
        *self.child.lock().unwrap() = Some(child);
        eventually("the daemon listens", || {
            UnixStream::connect(self.state.join("control.sock")).is_ok()
        });
    }

    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock().unwrap().take().unwrap();
        kill(Pid::from_raw(child.id() as i32), signal).unwrap();
        child.wait().unwrap();
    }

    pub fn restart(&self, signal: Signal) {
        self.signal(signal);
        self.serve();
    }

    /// Restarts it with other settings.
    pub fn reconfigure(&self, config: &str) {
        let storage = format!("storage = {:?}\n", self.storage);
        let storage = if config.contains("storage =") { "" } else { &storage };
        fs::write(self.config(), format!("{COLD}{storage}{config}")).unwrap();
        self.restart(Signal::SIGTERM);
    }

    pub fn has_host_storage(&self) -> bool {
        self.storage == "host"
    }

    pub fn config(&self) -> PathBuf {
        self.folder.path().join("config.toml")
    }

    pub fn pid(&self) -> i32 {
        fs::read_to_string(self.state.join("daemon.pid")).unwrap().trim().parse().unwrap()
    }

    /// A folder for the test's own files.
    pub fn scratch(&self) -> PathBuf {
        let path = self.folder.path().join("scratch");
        fs::create_dir_all(&path).unwrap();
        path
    }

    /// Any program, with the settings that lead cryobox to this daemon.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        match self.user {
            Some(user) => {
                command.env_clear().env("HOME", self.folder.path()).env("PATH", "/usr/bin:/bin");
                command.envs(std::env::var_os("CRYOBOX_RUNSC").map(|it| ("CRYOBOX_RUNSC", it)));
                command.uid(user).gid(user).current_dir("/")
            }
            None => {
                command.env("CRYOBOX_STATE_DIR", &self.state).env("CRYOBOX_CONFIG", self.config())
            }
        };
        command.envs(self.runsc.iter().map(|runsc| ("CRYOBOX_RUNSC", runsc))).stdin(Stdio::null());
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(self.user.map_or(CRYOBOX.into(), |_| self.public_program()));
        command.args(arguments);
        command
    }

    /// A copy of the program that other users can reach.
    pub fn public_program(&self) -> PathBuf {
        let copy = self.folder.path().join("cryobox");
        assert!(
            copy.exists() || Command::new("cp").arg(CRYOBOX).arg(&copy).status().unwrap().success()
        );
        copy
    }

    /// Runs as another user than the daemon's.
    pub fn command_as(&self, uid: u32, gid: u32, arguments: &[&str]) -> Command {
        let mut command = self.program(self.public_program());
        command.args(arguments).uid(uid).gid(gid).current_dir("/");
        command
    }

    pub fn cli(&self, arguments: &[&str]) -> Output {
        self.command(arguments).output().unwrap()
    }

    /// A client on stdio, past its handshake.
    pub fn client(&self) -> Client {
        Client::stdio(self.command(&["mcp"])).initialized()
    }

    /// A client on the MCP socket, before any handshake.
    pub fn socket(&self) -> Client {
        Client::socket(UnixStream::connect(self.state.join("cryobox.sock")).unwrap())
    }

    pub fn sandbox(&self) -> Sandbox {
        self.sandbox_with(json!({}))
    }

    pub fn full_sandbox(&self) -> Sandbox {
        self.sandbox_with(json!({"image": "full"}))
    }

    pub fn sandbox_with(&self, arguments: Value) -> Sandbox {
        Sandbox::create(self.client(), arguments)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.state.join("daemon.log")).unwrap_or_default()
    }

    /// The most memory that the daemon has had at once.
    pub fn peak_mb(&self) -> u64 {
        host::status(self.pid(), "VmHWM").parse::<u64>().unwrap() >> 10
    }

    /// The peak is otherwise that of the first boot, when the daemon reads its own program.
    pub fn forget_peak(&self) {
        fs::write(format!("/proc/{}/clear_refs", self.pid()), "5").unwrap();
    }

    /// Reads back from the host that a sandbox which is awake has its limits, and says whether it
    /// is.
    pub fn has_limits(&self, id: &str, memory_mb: u64, disk_mb: u64) -> bool {
        let Some(name) = self.instance_of(id) else { return false };
        let folders = host::cgroups(&name);
        let has = |files: &[&str], wanted: &dyn Fn(u64) -> bool| {
            let paths = folders.iter().flat_map(|it| files.iter().map(|file| it.join(file)));
            let mut texts = paths.filter_map(|path| fs::read_to_string(path).ok());
            texts.any(|text| text.split_whitespace().next().unwrap().parse().is_ok_and(wanted))
        };
        let disk = match self.has_host_storage() {
            true => self.quota_of(&name),
            false => self
                .state
                .join("private/sandboxes")
                .join(name)
                .join("disk")
                .metadata()
                .ok()
                .map(|it| it.len()),
        };
        has(&["memory.limit_in_bytes", "memory.max"], &|bytes| bytes >> 20 == memory_mb + 2304)
            && has(&["pids.max"], &|tasks| tasks == 8192)
            && has(&["cpu.cfs_quota_us", "cpu.max"], &|quota| quota > 0)
            && disk.is_some_and(|bytes| (disk_mb..3 * disk_mb + 65).contains(&(bytes >> 20)))
    }

    /// Stops the event loop of a running sandbox's agent, which only the host can reach.
    pub fn hang_agent(&self, id: &str) {
        let runsc = |verb: &[&str]| {
            let mut command = Command::new(Self::runsc());
            command
                .arg("--root")
                .arg(self.state.join("live/runsc"))
                .args(verb)
                .arg(self.instance(id));
            command
        };
        let pids = super::stdout_of(&mut runsc(&["ps", "--format=json"]));
        let first_child = serde_json::from_str::<Value>(&pids).unwrap()[1].to_string();
        super::stdout_of(runsc(&["kill", "--pid", &first_child]).arg("STOP"));
    }

    pub fn expect_errors(&self) {
        self.errors_expected.store(true, Ordering::Relaxed);
    }

    /// The names in one of the daemon's private folders.
    pub fn stored(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.state.join("private").join(folder)).into_iter().flatten();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    /// Waits until there are this many instances, and none of them has anything to do.
    #[track_caller]
    pub fn await_still(&self, instances: usize) {
        eventually(&format!("{instances} instances stand still"), || {
            let names = self.stored("sandboxes");
            names.len() == instances && self.is_still(&names)
        });
    }

    pub fn is_still(&self, instances: &[String]) -> bool {
        instances.iter().all(|name| self.sentry(name).is_some_and(host::is_stopped))
    }

    pub fn sentry(&self, instance: &str) -> Option<i32> {
        let file = self.state.join("private/sandboxes").join(instance).join("pid");
        fs::read_to_string(file).ok()?.trim().parse().ok()
    }

    /// The file proxy of a sandbox that is awake.
    pub fn gofer(&self, id: &str) -> i32 {
        let instance = self.instance(id);
        let is_it = |pid: &i32| {
            let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            line.contains("\0gofer\0") && line.contains(&instance)
        };
        host::pids().find(is_it).unwrap()
    }

    /// The name of a sandbox's instance, which starts with its id unless it was made ahead of need.
    pub fn instance(&self, id: &str) -> String {
        self.instance_of(id).unwrap()
    }

    pub fn instance_of(&self, id: &str) -> Option<String> {
        let records = rusqlite::Connection::open(self.state.join("private/records.db")).unwrap();
        let query = "SELECT record ->> '$.instance' FROM sandboxes WHERE id = ?";
        records.query_row(query, [id], |row| row.get(0)).unwrap()
    }

    /// A stop would hibernate them, which costs many tests more than their own work does.
    pub(super) fn kill_sandboxes(&self) {
        if UnixStream::connect(self.state.join("control.sock")).is_ok() {
            let listed = String::from_utf8(self.cli(&["ls", "-q"]).stdout).unwrap();
            let ids: Vec<_> = listed.lines().collect();
            if !ids.is_empty() {
                self.cli(&[&["kill"], &ids[..]].concat());
            }
        }
    }

    pub fn cgroup_name(&self) -> String {
        let hash = Sha256::digest(self.state.join("private").to_str().unwrap());
        format!("cryobox-{}", hex::encode(&hash[..6]))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.kill_sandboxes();
        }
        let stopped = self.cli(&["stop"]);
        let exit = self.child.get_mut().unwrap().take().map(|mut child| child.wait().unwrap());
        if std::thread::panicking() {
            let log = self.log();
            let end = &log[log.floor_char_boundary(log.len().saturating_sub(20_000))..];
            return eprintln!("The end of the daemon's log:\n{end}");
        }
        assert!(
            stopped.status.success() && exit.is_none_or(|exit| exit.success()),
            "{stopped:?} {exit:?}"
        );
        self.check_shared_images_are_unchanged();
        self.check_nothing_is_left();
        self.check_log(self.errors_expected.load(Ordering::Relaxed));
    }
}
