//! A PostgreSQL server in the test's own network, with a database named `postgres`.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::{eventually, host, stdout_of};

const NOBODY: u32 = 65534;

pub struct Postgres {
    folder: TempDir,
    server: Option<Child>,
}

impl Postgres {
    /// `settings` are lines for its configuration.
    pub fn start(settings: &str) -> Self {
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        let mut this = Self { folder, server: None };
        stdout_of(this.program("initdb").args(["--no-sync", "--auth=trust", "-U", "postgres"]));
        let data = this.folder.path().join("data");
        let common = "listen_addresses = '*'\nunix_socket_directories = ''\n";
        fs::write(data.join("postgresql.auto.conf"), format!("{common}{settings}")).unwrap();
        fs::write(data.join("pg_hba.conf"), "host all all all trust\n").unwrap();
        this.serve();
        this
    }

    pub fn serve(&mut self) {
        let log = File::options().append(true).create(true).open(self.folder.path().join("log"));
        self.server = Some(self.program("postgres").stderr(log.unwrap()).spawn().unwrap());
        eventually("PostgreSQL answers", || {
            self.program("pg_isready").output().unwrap().status.success()
        });
    }

    /// As a crash would, so that it recovers from its log.
    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            kill(Pid::from_raw(server.id() as i32), Signal::SIGQUIT).unwrap();
            server.wait().unwrap();
        }
    }

    pub fn is_running(&self) -> bool {
        self.server.is_some()
    }

    /// While `work` runs, it answers nothing.
    pub fn while_stopped<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Stopped(Vec<i32>);
        impl Drop for Stopped {
            fn drop(&mut self) {
                self.0.iter().for_each(|&pid| _ = kill(Pid::from_raw(pid), Signal::SIGCONT));
            }
        }
        let server = self.server.as_ref().unwrap().id() as i32;
        let children = host::pids().filter(|&pid| host::status(pid, "PPid") == server.to_string());
        let stopped = Stopped([server].into_iter().chain(children).collect());
        stopped.0.iter().for_each(|&pid| _ = kill(Pid::from_raw(pid), Signal::SIGSTOP));
        work()
    }

    pub fn query(&self, sql: &str) -> String {
        stdout_of(self.program("psql").args(["-XAtq", "-c", sql])).trim().into()
    }

    /// All that it holds, as SQL.
    pub fn dump(&self) -> String {
        stdout_of(&mut self.program("pg_dump"))
    }

    pub fn program(&self, name: &str) -> Command {
        let versions =
            fs::read_dir("/usr/lib/postgresql").expect("scripts/test.sh installs PostgreSQL");
        let folder: PathBuf = versions.map(|it| it.unwrap().path()).max().unwrap();
        let mut command = Command::new(folder.join("bin").join(name));
        command.env_clear().env("PGDATA", self.folder.path().join("data"));
        command.env("PGHOST", "127.0.0.1").env("PGUSER", "postgres");
        command.uid(NOBODY).gid(NOBODY).current_dir("/").stdin(Stdio::null());
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}
