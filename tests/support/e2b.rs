//! A daemon that is set up for E2B's SDKs, and programs that are pointed at it.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::net::UdpSocket;
use std::process::Command;

use super::{CRYOBOX, Daemon, Setup, installed, shared_root, stdout_of};

/// Every name under the daemon's domain must resolve, which a hosts file cannot arrange.
const WITH_OUR_RESOLVER: &str = r#"mount --bind "$0" /etc/resolv.conf && exec "$@""#;

/// Python must not write to an image, nor leave root's files in the checkout.
const BYTECODE: &str = "/var/cache/cryobox-test/bytecode";

pub struct E2b<D = Daemon> {
    pub daemon: D,
    variables: BTreeMap<String, String>,
}

impl E2b {
    pub fn on_one_port() -> Self {
        Self::with(Setup::default())
    }

    pub fn by_domain() -> Self {
        let config = "[http]\nlisten = '127.0.0.1:443'\ndomain = 'cryobox.test'";
        Self::with(Setup { config, ..Setup::default() })
    }

    /// On one port, with a store that templates may be built in.
    pub fn with_own_images() -> Self {
        let config = "default_image = 'python'";
        let e2b = Self::with(Setup { config, own_images: true, ..Setup::default() });
        for image in ["base", "python", "full"] {
            e2b.daemon.link_image(image);
        }
        e2b
    }

    pub fn with(setup: Setup) -> Self {
        // As no child of ours, it can be restarted by the program under test.
        Self::of(Daemon::with(Setup { on_demand: true, ..setup }))
    }
}

impl<D: Borrow<Daemon>> E2b<D> {
    pub fn of(daemon: D) -> Self {
        fs::write(daemon.borrow().scratch().join("resolv.conf"), "nameserver 127.0.0.1\n").unwrap();
        let names = UdpSocket::bind("127.0.0.1:53").unwrap();
        std::thread::spawn(move || resolve_to_loopback(&names));
        Self { variables: exports(daemon.borrow().command(&[])), daemon }
    }

    /// A program with `cryobox` on its path, what `cryobox e2b env` prints, and none of the host's
    /// variables.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let (settings, home) =
            (self.daemon.borrow().program("unshare"), self.daemon.borrow().scratch());
        let path = format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", CRYOBOX.rsplit_once('/').unwrap().0);
        let mut command = Command::new("unshare");
        command.env_clear().envs(settings.get_envs().filter_map(|(name, it)| Some((name, it?))));
        command.env("PATH", path + ":/usr/local/bin").env("CRYOBOX_RUNSC", Daemon::runsc());
        command.env("HOME", &home).env("TMPDIR", &home).env("LANG", "C.UTF-8");
        command.envs(&self.variables).current_dir(&home);
        command.args(["--mount", "--propagation", "slave", "sh", "-c", WITH_OUR_RESOLVER]);
        command.arg(home.join("resolv.conf")).arg(program);
        command
    }

    /// The Python of one of the environments in `tests/clients/e2b/requirements`.
    pub fn python(&self, environment: &str) -> Command {
        let mut python = self.program(installed(&format!("e2b/{environment}/bin/python")));
        python.env("PYTHONPYCACHEPREFIX", BYTECODE);
        python
    }

    /// As `python`, for packages that need a newer Python than Debian 12's. This is the image's,
    /// which runs on the host with the image's loader and libraries.
    pub fn newer_python(&self, environment: &str) -> Command {
        let root = shared_root("python");
        let libraries = root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        let mut files = fs::read_dir(&libraries).unwrap().map(|entry| entry.unwrap().path());
        let loader = files.find(|it| it.to_string_lossy().contains("/ld-linux-")).unwrap();
        let mut python = self.program(loader);
        python.arg("--library-path").arg(libraries).arg(root.join("usr/bin/python3")).arg("-S");
        python.env("PYTHONHOME", root.join("usr"));
        python.env("PYTHONPATH", installed(&format!("e2b/{environment}")));
        python.env("PYTHONPYCACHEPREFIX", BYTECODE);
        python
    }

    #[track_caller]
    pub fn check_no_sandbox_is_left(&self) {
        assert_eq!(stdout_of(&mut self.daemon.borrow().command(&["ls", "-q"])), "");
    }
}

/// The variables that `cryobox e2b env` sets.
pub fn exports(mut command: Command) -> BTreeMap<String, String> {
    let pair = |line: &str| {
        let (name, value) = line.strip_prefix("export ").unwrap().split_once('=').unwrap();
        (name.into(), value.into())
    };
    stdout_of(command.args(["e2b", "env"])).lines().map(pair).collect()
}

/// Answers DNS queries for names under `.test` and `.localhost`, and denies that others exist.
fn resolve_to_loopback(socket: &UdpSocket) {
    const HEADER: usize = 12;
    const LOOPBACK: &[u8] = b"\xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04\x7f\0\0\x01";
    let mut query = [0; 512];
    while let Ok((_, client)) = socket.recv_from(&mut query) {
        let name = query[HEADER..].split(|byte| *byte == 0).next().unwrap();
        let question = &query[HEADER..][..name.len() + 5];
        let exists = name.ends_with(b"\x04test") || name.ends_with(b"\x09localhost");
        let has_address = exists && question.ends_with(b"\0\x01\0\x01");
        let flags = [0x81, if exists { 0x80 } else { 0x83 }];
        let counts = [0, 1, 0, has_address.into(), 0, 0, 0, 0];
        let answer = if has_address { LOOPBACK } else { &[] };
        socket.send_to(&[&query[..2], &flags, &counts, question, answer].concat(), client).unwrap();
    }
}
