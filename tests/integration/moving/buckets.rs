//! Archives in S3, over a network that fails.

use std::fs;
use std::process::Stdio;

use super::{KEY, empty, imported, scratch_file, with_tiny_image};
use crate::support::*;

const URL: &str = "s3://bucket/team/a b";

fn sends_only_what_is_missing_through_faults(is_deployable: bool) {
    let (from, to) = (with_tiny_image("host", ""), empty("host", ""));
    let (s3, sandbox) = (S3::start(is_deployable), from.sandbox());
    let export = || {
        let before = s3.uploaded();
        let output =
            s3.configure(&mut from.command(&["export", &sandbox.id, URL])).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{said}");
        (
            s3.uploaded() - before,
            said[said.find("s3://").unwrap()..].split(',').next().unwrap().to_owned(),
        )
    };
    let sum = sandbox.output("head -c 60000000 /dev/urandom > data; echo 1 > n; md5sum data");
    has(
        stderr_of(from.command(&["export", &sandbox.id, URL]).env_remove("AWS_ACCESS_KEY_ID")),
        "no credentials",
    );
    has(
        stderr_of(s3.configure(&mut from.command(&["export", &sandbox.id, "s3://absent"]))),
        "s3://absent",
    );

    let mut broken = s3
        .configure(&mut from.command(&["export", &sandbox.id, URL]))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    eventually("some of it is there", || s3.keys("team/a%20b/indexes").len() >= 3);
    broken.kill().and_then(|()| broken.wait()).unwrap();
    // The daemon may be about to notice.
    std::thread::sleep(std::time::Duration::from_millis(500));
    let (resumed, first) = export();
    let stored: usize = s3
        .keys("team")
        .iter()
        .map(|key| S3::request("GET", &key.replace(' ', "%20")).unwrap().len())
        .sum();
    assert!(resumed + (20 << 20) < stored as u64, "{resumed} of {stored}");

    sandbox.output("echo 2 > n");
    let (second, _) = export();
    assert!(second < stored as u64 / 20, "{second} of {stored}");

    s3.set_faults(true);
    let more = sandbox.output("head -c 20000000 /dev/urandom > more; echo 3 > n; md5sum more");
    export();
    let latest = imported(&to, s3.configure(&mut to.command(&["import", URL])));
    assert_eq!(latest.output("md5sum data; md5sum more; cat n"), format!("{sum}{more}3\n"));
    assert!(s3.set_faults(false) >= 3);
    assert_eq!(
        imported(&to, s3.configure(&mut to.command(&["import", &first]))).output("cat n"),
        "1\n"
    );
    S3::request("DELETE", &s3.keys("team/a%20b/packs")[0].replace(' ', "%20")).unwrap();
    export();
    assert_eq!(
        imported(&to, s3.configure(&mut to.command(&["import", URL]))).output("md5sum data"),
        sum
    );

    let key = scratch_file(&from, "key");
    fs::write(&key, KEY).unwrap();
    has(
        stderr_of(s3.configure(&mut from.command(&["backup", URL, "--key", &key]))),
        "not encrypted",
    );
    stdout_of(s3.configure(&mut from.command(&["backup", "s3://bucket/safe", "--key", &key])));
    assert!(
        s3.keys("safe").iter().all(|key| S3::request("GET", key).unwrap().starts_with(b"age-enc"))
    );
    has(stderr_of(s3.configure(&mut to.command(&["restore", "s3://bucket/safe"]))), "--key");
    stdout_of(s3.configure(&mut to.command(&["restore", "s3://bucket/safe", "--key", &key])));
    assert_eq!(Sandbox { client: to.client(), id: sandbox.id.clone() }.output("cat n"), "3\n");
}

#[test]
fn a_bucket_is_sent_only_what_it_lacks_through_faults_and_breaks() {
    sends_only_what_is_missing_through_faults(false);
}

#[test]
#[ignore = "slow"]
fn the_same_holds_with_minio() {
    sends_only_what_is_missing_through_faults(true);
}
