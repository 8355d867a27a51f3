//! An S3 server in the test's own network, with a bucket named `bucket`, behind a faulty proxy.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use super::{eventually, installed};

const SERVER: &str = "127.0.0.1:9000";
const PROXY: &str = "127.0.0.1:9001";
const USER: [&str; 2] = ["tester", "not-a-secret"];

pub struct S3 {
    server: Child,
    proxy: Arc<Proxy>,
    _data: tempfile::TempDir,
}

#[derive(Default)]
struct Proxy {
    uploaded: AtomicU64,
    has_faults: AtomicBool,
    faults: AtomicU64,
    is_over: AtomicBool,
}

impl S3 {
    /// Moto, or else MinIO. Start it after the daemons, each of which gives the thread a new
    /// network.
    pub fn start(is_deployable: bool) -> Self {
        let data = tempfile::tempdir_in("/var/tmp").unwrap();
        let mut server = Command::new(installed(if is_deployable {
            "minio/bin/minio"
        } else {
            "venv/bin/moto_server"
        }));
        match is_deployable {
            true => server.args(["server", "--address", SERVER]).arg(data.path()),
            false => server.args(["-H", "127.0.0.1", "-p", "9000"]),
        };
        server
            .env_clear()
            .env("HOME", data.path())
            .env("MINIO_UPDATE", "off")
            .env("MINIO_BROWSER", "off");
        server.env("MINIO_ROOT_USER", USER[0]).env("MINIO_ROOT_PASSWORD", USER[1]);
        let server = server.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let s3 = Self { server, proxy: Arc::default(), _data: data };
        eventually("the bucket is made", || Self::request("PUT", "").is_some());
        let (listener, proxy) = (TcpListener::bind("0.0.0.0:9001").unwrap(), s3.proxy.clone());
        std::thread::spawn(move || {
            for (number, client) in listener.incoming().flatten().enumerate() {
                if proxy.is_over.load(SeqCst) {
                    return;
                }
                let proxy = proxy.clone();
                std::thread::spawn(move || proxy.serve(number, client));
            }
        });
        s3
    }

    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("AWS_ACCESS_KEY_ID", USER[0]).env("AWS_SECRET_ACCESS_KEY", USER[1]);
        command.env("AWS_ENDPOINT_URL", format!("http://{PROXY}")).env("NO_PROXY", "127.0.0.1")
    }

    /// The bytes that clients have sent.
    pub fn uploaded(&self) -> u64 {
        self.proxy.uploaded.load(SeqCst)
    }

    /// Returns how many there have been so far.
    pub fn set_faults(&self, has_faults: bool) -> u64 {
        self.proxy.has_faults.store(has_faults, SeqCst);
        self.proxy.faults.load(SeqCst)
    }

    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let listing =
            Self::request("GET", &format!("?prefix={}", prefix.replace('/', "%2F"))).unwrap();
        let listing = String::from_utf8(listing).unwrap();
        listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().into()).collect()
    }

    /// Straight to the server. None if it fails.
    pub fn request(method: &str, key: &str) -> Option<Vec<u8>> {
        let mut curl = Command::new("curl");
        curl.args([
            "-sf",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            &USER.join(":"),
        ]);
        curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-X", method]);
        let output = curl.arg(format!("http://{SERVER}/bucket/{key}")).output().unwrap();
        output.status.success().then_some(output.stdout)
    }
}

impl Proxy {
    /// With faults, of each five connections one gets 503 or an answer that is not HTTP, one is
    /// reset at once, and one is cut after its first megabyte either way.
    fn serve(&self, number: usize, mut client: TcpStream) -> io::Result<()> {
        let fault = Some(number % 5).filter(|&it| it < 3 && self.has_faults.load(SeqCst));
        self.faults.fetch_add(fault.is_some().into(), SeqCst);
        match fault {
            Some(0) => {
                client.set_read_timeout(Some(Duration::from_millis(50)))?;
                let _until_it_waits = io::copy(&mut client, &mut io::sink());
                let status =
                    if number.is_multiple_of(2) { "HTTP/1.1 503 Slow Down" } else { "garbled" };
                return write!(
                    client,
                    "{status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
                );
            }
            Some(1) => return socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)),
            _ => {}
        }
        let (server, most) = (TcpStream::connect(SERVER)?, fault.map_or(u64::MAX, |_| 1 << 20));
        let pass = |from: &TcpStream, mut to: &TcpStream, count: &AtomicU64| {
            let (mut from, mut buffer) = (from.take(most), vec![0; 64 << 10]);
            while let Ok(length @ 1..) = from.read(&mut buffer)
                && to.write_all(&buffer[..length]).is_ok()
            {
                count.fetch_add(length as u64, SeqCst);
            }
            let _ = [&client, &server].map(|stream| stream.shutdown(Shutdown::Both));
        };
        std::thread::scope(|scope| {
            scope.spawn(|| pass(&client, &server, &self.uploaded));
            pass(&server, &client, &AtomicU64::new(0));
        });
        Ok(())
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.proxy.is_over.store(true, SeqCst);
        let _wakes_the_proxy = TcpStream::connect(PROXY);
        self.server.kill().and_then(|()| self.server.wait()).unwrap();
    }
}
