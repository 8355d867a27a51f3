//! Each instruction means what it does to Docker.

use std::fs;

use serde_json::json;

use super::*;

#[test]
fn variables_users_folders_and_shells_hold_in_the_steps_and_in_the_sandbox() {
    let daemon = with_busybox(Setup::default());
    let dockerfile = r#"
        ARG BASE=missing
        ARG KEPT=global
        FROM ${BASE}
        ARG KEPT GIVEN=default UNSET
        ENV A=1 B="two words" PATH=/app/bin:$PATH
        ENV A=2 C=$A D=${UNSET:-fallback}
        ENV OLD form with spaces
        ENV LATER=env KEPT=$KEPT
        ARG LATER=arg
        LABEL team="a b"
        EXPOSE 80 53/udp
        RUN echo "$(id -u) $HOME $PWD $KEPT $GIVEN ${BASE-hidden} $LATER" >/first
        USER dev
        WORKDIR /app
        WORKDIR sub
        RUN ["sh", "-c", "echo $(id -u):$(id -G) $HOME $PWD >second"]
        SHELL ["/bin/env", "VIA=shell", "/bin/sh", "-c"]
        RUN echo $VIA >third
        ENTRYPOINT ["echo", "entry"]
        CMD ["from", "cmd"]
    "#;
    let arguments = ["--build-arg", "BASE=busybox", "--build-arg", "GIVEN"];
    log_of(daemon.build("app", dockerfile).args(arguments).env("GIVEN", "passed on"));

    let client = daemon.client();
    let created = client.call("createSandbox", json!({"image": "app", "run_image_command": true}));
    check(&created, json!({"user": "dev"}));
    let sandbox = Sandbox { client, id: text(&created["sandbox_id"]).into() };
    let job = sandbox.on_job("readJob", &created, json!({}));
    check(&job, json!({"status": "ok", "stdout": "entry from cmd\n"}));
    assert_eq!(
        sandbox.output("cat /first second third; echo $A/$B/$C/$D/$OLD/${GIVEN-gone} $HOME"),
        "0 /root / global passed on hidden arg\n7:8 50 /home/dev /app/sub\nshell\n\
         2/two words/1/fallback/form with spaces/gone /home/dev\n"
    );
    has(sandbox.output("echo $PATH; stat -c %u /app/sub"), ":/bin\n7\n");
}

#[test]
fn copy_and_add_place_files_with_their_owners_and_modes() {
    let daemon = with_busybox(Setup::default());
    shell(&format!(
        "cd {:?}; mkdir -p src/deep logs packed/inner
        for file in a.txt b.txt src/deep/c src/secret.key logs/old logs/kept packed/inner/d; do
            echo $file >$file
        done
        chmod 640 a.txt; chown 55:56 b.txt; ln -s deep/c src/link
        tar -cJf packed.tar.xz -C packed .; tar -cjf packed.tar.bz2 -C packed .
        printf '# Comment\n**/*.key\nlogs\n!logs/kept\n' >.dockerignore",
        daemon.context()
    ));
    let dockerfile = "FROM busybox AS tools
        RUN mkdir /built && echo tool >/built/tool && chown 9:9 /built/tool
        FROM busybox AS unused
        RUN false
        FROM busybox
        WORKDIR /t
        COPY *.txt texts/
        COPY a.txt renamed
        COPY --chown=dev:staff --chmod=750 src owned/new
        COPY logs logs
        COPY --from=tools /built/tool .
        COPY --from=busybox /etc/group group
        ADD packed.tar.xz xz
        ADD packed.tar.bz2 bz2/
        COPY --chmod=600 packed.tar.xz whole
        ENV NAME=value
        COPY <<EOF <<'RAW' notes/
$NAME
EOF
$NAME
RAW
        RUN <<EOF
echo one >notes/ran
echo two >>notes/ran
EOF
        RUN <<EOF
#!/bin/awk -f
BEGIN { print \"script\" >\"notes/script\" }
EOF
        RUN cat <<-EOF >notes/piped
\t$NAME
\tEOF
";
    log_of(&mut daemon.build("app", dockerfile));
    let list = "find . ! -type d ! -path './notes/*' | sort | xargs stat -c '%n %a %u:%g'
        stat -c %u owned; cat notes/EOF notes/RAW notes/ran notes/script notes/piped owned/new/link";
    assert_eq!(
        output_in(&daemon, "app", list),
        "./bz2/inner/d 644 0:0\n./group 644 0:0\n./logs/kept 644 0:0\n./owned/new/deep/c 750 7:50\n\
         ./owned/new/link 777 7:50\n./renamed 640 0:0\n./texts/a.txt 640 0:0\n\
         ./texts/b.txt 644 0:0\n./tool 644 9:9\n./whole 600 0:0\n./xz/inner/d 644 0:0\n\
         7\nvalue\n$NAME\none\ntwo\nscript\nvalue\nsrc/deep/c\n"
    );
    log_of(daemon.build("tools", dockerfile).args(["--target", "tools"]));
    assert_eq!(output_in(&daemon, "tools", "cat /built/tool; test ! -e /t"), "tool\n");
}

#[test]
fn a_steps_removals_and_links_reach_the_image_and_its_leftovers_do_not() {
    for storage in STORAGES {
        let daemon = on_storage(storage);
        let dockerfile = "FROM busybox
            RUN mkdir -p /t/gone /t/remade /t/moved && cd /t && touch gone/a remade/old moved/b file was-file
            RUN cd /t && rm -r gone remade was-file && mkdir remade was-file && touch remade/new \\
                && mv moved elsewhere && echo text >file && ln file hard && chmod 4711 file; sleep 600 &
        ";
        log_of(&mut daemon.build("app", dockerfile));
        assert_eq!(
            output_in(
                &daemon,
                "app",
                "cd /t; echo $(find . | sort); stat -c '%h %a' hard; cat hard"
            ),
            ". ./elsewhere ./elsewhere/b ./file ./hard ./remade ./remade/new ./was-file\n2 4711\ntext\n",
            "{storage}"
        );
        let files = publishing::files_of(&daemon, "app");
        let is_ours = |path: &&String| path.contains("cryobox") || path.contains("resolv");
        assert_eq!(files.iter().filter(is_ours).collect::<Vec<_>>(), [""; 0], "{storage}");
        daemon.check_clean();
    }
}

#[test]
fn a_files_capabilities_hold_where_runsc_has_them() {
    let daemon = Daemon::with(Setup { own_images: true, ..Setup::default() });
    daemon.link_image("python");
    let dockerfile = r#"FROM python
        RUN cp /usr/bin/chown /capable && touch /file && python3 -c "import os, struct; \
            os.setxattr('/capable', 'security.capability', struct.pack('<5I', 0x2000001, 1, 0, 0, 0))"
        USER user"#;
    if !has_current_runsc() {
        return has(stderr_of(&mut daemon.build("app", dockerfile)), "Operation not supported");
    }
    log_of(&mut daemon.build("app", dockerfile));
    assert_eq!(output_in(&daemon, "app", "/capable 9 /file; stat -c %u /file"), "9\n");
}

#[test]
fn a_step_that_rebuilds_the_bundle_trusts_the_operators_certificate_and_its_image_does_not() {
    let (daemon, _host) = TestHost::with(Setup { own_images: true, ..Setup::default() });
    daemon.link_image("base");
    let dockerfile = "FROM base\nRUN update-ca-certificates && curl -fsS https://a.test/hello";
    log_of(&mut daemon.build("app", dockerfile));
    let removal = "RUN rm /etc/ssl/certs/ca-certificates.crt";
    let anew = format!("FROM base\n{removal}\nRUN update-ca-certificates");
    log_of(&mut daemon.build("anew", anew));
    daemon.reconfigure("");
    let look = "cksum /etc/ssl/certs/ca-certificates.crt; ls /etc/ssl/certs /usr/local/share/ca-certificates";
    let [app, anew, base] = ["app", "anew", "base"].map(|image| output_in(&daemon, image, look));
    assert_eq!([app, anew], [&*base; 2]);
}

#[test]
fn a_dockerfile_as_windows_saves_it_builds_the_same() {
    let daemon = with_busybox(Setup::default());
    let plain =
        "FROM busybox\nENV WORD=é\nCOPY <<EOF /note\n$WORD\nEOF\nCOPY . \\  \n\n# Comment\n/all/\n";
    for name in ["kept", "ignored"] {
        fs::write(daemon.context().join(name), "").unwrap();
    }
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |text: &str| windows(text).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let listed = [0, 1, 2].map(|form| {
        let save = |text: &str| [Vec::from(text), windows(text).into(), utf16(text)][form].clone();
        fs::write(daemon.context().join(".dockerignore"), save("ignored\n.dockerignore\n"))
            .unwrap();
        stdout_of(&mut daemon.build("app", save(plain)))
    });
    assert_eq!([&listed[1], &listed[2]], [&listed[0]; 2]);
    assert_eq!(output_in(&daemon, "app", "cat /note; ls -A /all"), "é\nkept\n");
}

#[test]
fn steps_reach_what_the_network_policy_allows_and_keep_none_of_the_operators_files() {
    let config = "files = { '~/.netrc' = 'FOLDER/sources.list' }\nenvs = { MIRROR = 'secret' }";
    let (daemon, _host) = TestHost::with(Setup { config, own_images: true, ..Setup::default() });
    daemon.build_busybox();
    let fetch = |host| format!("FROM busybox\nRUN test -s ~/.netrc && wget -q http://{host}/hello");
    let add = |host| format!("FROM busybox\nADD https://{host}/hello /added/");
    log_of(&mut daemon.build("app", fetch("a.test") + "\nADD https://a.test/hello /added/"));
    assert_eq!(output_in(&daemon, "app", "cat /hello /added/hello"), "hello\nhello\n");
    let is_operators = |path: &String| ["netrc", "ssl", "cert"].iter().any(|it| path.contains(it));
    let own = publishing::files_of(&daemon, "busybox");
    let added = publishing::files_of(&daemon, "app").into_iter().filter(|it| !own.contains(it));
    assert_eq!(added.filter(is_operators).collect::<Vec<_>>(), [""; 0]);
    assert!(!publishing::config_of(&daemon, "app").to_string().contains("secret"));

    let changing = "FROM busybox\nRUN echo mine >>~/.netrc";
    has(log_of(&mut daemon.build("app", changing)), "\"/root/.netrc\" is the operator's");

    for dockerfile in [fetch("private.test"), add("private.test")] {
        has(stderr_of(&mut daemon.build("app", dockerfile)), "line 2 of the Dockerfile");
    }
    for dockerfile in [fetch("b.test"), add("b.test")] {
        stderr_of(daemon.build("app", dockerfile).args(["--network", "none"]));
    }
    stderr_of(&mut daemon.build("app", fetch("b.test").replace("RUN", "RUN --network=none")));
    let wrong = format!("ADD --checksum=sha256:{}", "0".repeat(64));
    has(stderr_of(&mut daemon.build("app", add("a.test").replace("ADD", &wrong))), "checksum is");
}
