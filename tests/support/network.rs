//! A test host, in a network namespace that is joined to the daemon's and to nothing else.
//!
//! Its addresses are from the ranges for documentation. The daemon is told to let in those of
//! `a.test`, `b.test`, `x.wild.test` and `void.test`, where nothing answers. That leaves out
//! `private.test`, and its own.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

use super::{Daemon, Setup, eventually, shell};

const HOSTS: &str = "127.0.0.1 localhost
203.0.113.10 a.test twin.test
203.0.113.11 b.test
203.0.113.12 x.wild.test
198.51.100.10 private.test
203.0.113.13 void.test
203.0.113.1 own.test
";

/// Patient enough that the daemon gives up first.
const RESOLVER: &str = "nameserver 203.0.113.10\noptions timeout:30 attempts:1\n";

pub struct TestHost {
    pub folder: TempDir,
    server: Child,
}

impl TestHost {
    /// `setup.config` goes into the `[network]` table. There, `FOLDER` stands for the host's.
    pub fn with(setup: Setup) -> (Daemon, Self) {
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let path = folder.path().to_str().unwrap();
        fs::write(folder.path().join("hosts"), HOSTS).unwrap();
        fs::write(folder.path().join("resolv.conf"), RESOLVER).unwrap();
        fs::write(folder.path().join("sources.list"), "deb [trusted=yes] http://a.test/apt ./\n")
            .unwrap();
        shell(&format!(
            "cd {path}; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            $new -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
            $new -subj /CN=a.test -keyout host.key -out host.pem -CA ca.pem -CAkey ca.key \
                -addext subjectAltName=DNS:a.test,DNS:b.test,DNS:twin.test -addext basicConstraints=CA:FALSE"
        ));
        let config = format!(
            "[network]\nallow_private = ['203.0.113.8/29']\nca_certificates = ['FOLDER/ca.pem']\n{}",
            setup.config
        );
        let config = &config.replace("FOLDER", path);
        let daemon = Daemon::with(Setup { config, on_demand: true, ..setup });

        let mut server = Command::new("unshare");
        server.args(["--net", "/usr/bin/python3", "-B"]).stdin(Stdio::piped());
        server.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hosts/test_host.py")).arg(path);
        let host = Self { server: server.spawn().unwrap(), folder };
        eventually("the test host serves", || host.log().contains("ready"));
        host.join();
        if !setup.on_demand {
            daemon.serve();
        }
        (daemon, host)
    }

    pub fn start(config: &str) -> (Daemon, Self) {
        Self::with(Setup { config, ..Setup::default() })
    }

    pub fn pid(&self) -> u32 {
        self.server.id()
    }

    /// The requests that have reached it.
    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    /// Wires it to this thread's namespace, and makes it this thread's name server.
    fn join(&self) {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let (path, pid) = (self.folder.path().display(), self.pid());
        shell(&format!(
            "mount --make-rslave /
            for file in hosts resolv.conf; do mount --bind {path}/$file /etc/$file; done
            ip link add near type veth peer name far netns {pid}
            ip link set near addrgenmode none up
            ip address add 203.0.113.1/24 dev near
            ip neighbour add 203.0.113.13 lladdr 02:00:00:00:00:01 dev near
            ip route add 198.51.100.0/24 dev near
            nsenter --net --target {pid} sh -ec 'ip link set far up
                for address in 203.0.113.10 203.0.113.11 203.0.113.12 198.51.100.10; do
                    ip address add $address/24 dev far
                done'"
        ));
    }
}

impl Drop for TestHost {
    fn drop(&mut self) {
        self.server.kill().unwrap();
        self.server.wait().unwrap();
        for file in ["/etc/hosts", "/etc/resolv.conf"] {
            let _ = nix::mount::umount(file);
        }
    }
}
