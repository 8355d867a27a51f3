//! Three daemons, each in a network namespace of its own. A bridge in a fourth joins them to
//! PostgreSQL, an S3 server and the test, and to nothing else.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

use super::{CRYOBOX, Daemon, PATIENCE, Postgres, S3, Setup, eventually, shell, stdout_of, text};

/// The addresses are from a range for documentation.
const SERVERS: &str = "192.0.2.100";

pub struct Cluster {
    /// Before the servers, so that they are dropped first.
    pub hosts: Vec<Daemon>,
    networks: Vec<File>,
    pub database: Postgres,
    pub s3: S3,
    /// Lines for the `[cluster]` table.
    pub more_settings: &'static str,
    lease_seconds: u64,
}

impl Cluster {
    /// The hosts `a`, `b` and `c`, of which the first has built `busybox`, the default image.
    pub fn start(lease_seconds: u64, config: &str) -> Self {
        let setup =
            Setup { config: &format!("default_image = 'busybox'\n{config}"), ..Setup::default() };
        let cluster = Self::prepare(lease_seconds, [setup; 3]);
        (0..3).for_each(|host| cluster.join(host));
        cluster.hosts[0].build_busybox();
        cluster
    }

    /// No daemon runs yet, and none is in the cluster. Each has a store of images of its own.
    pub fn prepare(lease_seconds: u64, setups: [Setup; 3]) -> Self {
        let (mut hosts, mut networks) = (Vec::new(), Vec::new());
        for setup in setups {
            let config = &format!(
                "{}\n[http]\nlisten = '0.0.0.0:8750'\nallow_remote = true\n",
                setup.config
            );
            hosts.push(Daemon::with(Setup { config, own_images: true, on_demand: true, ..setup }));
            networks.push(File::open("/proc/thread-self/ns/net").unwrap());
        }
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        shell(&format!(
            "ip link set lo up; ip link add hub type bridge
            ip address add {SERVERS}/24 dev hub; ip link set hub up"
        ));
        for (host, network) in networks.iter().enumerate() {
            let (network, address) = (path_of(network), Self::address(host));
            shell(&format!(
                "ip link add host{host} type veth peer name uplink netns {network}
                ip link set host{host} master hub up
                nsenter --net={network} sh -ec 'ip address add {address}/24 dev uplink
                    ip link set uplink up'"
            ));
        }
        let database = Postgres::start(
            "logging_collector = on\nlog_destination = jsonlog\nlog_filename = all",
        );
        Self { hosts, networks, database, s3: S3::start(false), more_settings: "", lease_seconds }
    }

    pub fn name(host: usize) -> &'static str {
        ["a", "b", "c"][host]
    }

    pub fn address(host: usize) -> String {
        format!("192.0.2.{}", host + 1)
    }

    pub fn url(host: usize) -> String {
        format!("http://{}:8750", Self::address(host))
    }

    pub fn database_url() -> String {
        format!("postgres://postgres@{SERVERS}/postgres")
    }

    /// Gives a host that is not running the cluster's settings, and starts it.
    pub fn join(&self, host: usize) {
        self.add_settings(host);
        self.serve(host);
    }

    pub fn add_settings(&self, host: usize) {
        let path = self.hosts[host].config();
        let table = format!(
            "[cluster]\ndatabase = '{}'\nbucket = 's3://bucket/cluster'\naddress = '{}:8751'\n\
             name = '{}'\nlease_seconds = {}\n{}\n",
            Self::database_url(),
            Self::address(host),
            Self::name(host),
            self.lease_seconds,
            self.more_settings,
        );
        fs::write(&path, fs::read_to_string(&path).unwrap() + &table).unwrap();
    }

    pub fn serve(&self, host: usize) {
        self.hosts[host].serve_with(self.serve_command(host));
    }

    pub fn serve_command(&self, host: usize) -> Command {
        let mut command = self.hosts[host].program("nsenter");
        command.arg(format!("--net={}", path_of(&self.networks[host]))).args([CRYOBOX, "serve"]);
        self.s3.configure(&mut command).env("NO_PROXY", SERVERS);
        command.env("AWS_ENDPOINT_URL", format!("http://{SERVERS}:9001"));
        command
    }

    pub fn is_running(&self, host: usize) -> bool {
        UnixStream::connect(self.hosts[host].state.join("control.sock")).is_ok()
    }

    /// Without the link, the host's packets vanish.
    pub fn set_link(&self, host: usize, is_up: bool) {
        shell(&format!("ip link set host{host} {}", if is_up { "master hub" } else { "nomaster" }));
    }

    /// A call that goes to a host's socket, and so starts no daemon.
    pub fn try_call(&self, host: usize, tool: &str, arguments: Value) -> Result<Value, String> {
        let client = self.hosts[host].socket().initialized();
        client.outcome(client.start(tool, arguments))
    }

    /// Tries again for as long as the error says that this is safe.
    #[track_caller]
    pub fn call(&self, host: usize, tool: &str, arguments: Value) -> Value {
        let began = Instant::now();
        loop {
            match self.try_call(host, tool, arguments.clone()) {
                Err(error) if error.starts_with("unavailable: ") && began.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(200));
                }
                outcome => return outcome.unwrap(),
            }
        }
    }

    pub fn describe(&self, through: usize, id: &str) -> Value {
        self.call(through, "listSandboxes", json!({"sandbox_id": id}))["sandboxes"][0].take()
    }

    #[track_caller]
    pub fn holder(&self, through: usize, id: &str) -> usize {
        let sandbox = self.describe(through, id);
        (0..3).find(|&host| Self::name(host) == text(&sandbox["host"])).unwrap()
    }

    /// Each host's state, in order of name.
    pub fn states(&self, through: usize) -> Vec<String> {
        let listed = stdout_of(&mut self.hosts[through].command(&["host", "ls", "--json"]));
        let hosts: Vec<Value> = serde_json::from_str(&listed).unwrap();
        hosts.iter().map(|host| text(&host["state"]).into()).collect()
    }

    /// Undoes every fault.
    pub fn heal(&mut self) {
        if !self.database.is_running() {
            self.database.serve();
        }
        for host in 0..3 {
            self.set_link(host, true);
            if !self.is_running(host) {
                self.serve(host);
            }
        }
        for host in 0..3 {
            let is_ready = || {
                self.try_call(host, "createSandbox", json!({"image": "?"}))
                    .is_err_and(|it| !it.starts_with("unavailable"))
            };
            eventually("the host holds its lease", is_ready);
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // A daemon that was killed may have left sandboxes, which only its successor removes.
        let healed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            self.heal();
            self.hosts[0].kill_sandboxes();
        }));
        assert!(healed.is_ok() || std::thread::panicking());
    }
}

fn path_of(network: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), network.as_raw_fd())
}
