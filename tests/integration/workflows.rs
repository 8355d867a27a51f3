//! Whole pieces of work, as an agent would do them.

use std::fs;

use serde_json::json;

use crate::support::*;

const SERVER: &str = "const http = require('node:http');
const greet = (name) => `Helo, ${name}`;
module.exports = { greet };
if (require.main === module) http.createServer((request, reply) => reply.end(greet(request.url.slice(1)))).listen(3000);
";

#[test]
fn fixing_a_web_app() {
    let daemon = Daemon::start();
    let repo = daemon.scratch();
    fs::write(repo.join("server.js"), SERVER).unwrap();
    fs::write(
        repo.join("a.test.js"),
        "require('node:assert').equal(require('./server').greet('x'), 'Hello, x');",
    )
    .unwrap();
    fs::write(
        repo.join("package.json"),
        r#"{"scripts": {"start": "node server.js", "test": "node --test"}}"#,
    )
    .unwrap();
    let on_host = |script: &str| {
        assert!(
            daemon
                .program("sh")
                .args(["-ec", script])
                .current_dir(&repo)
                .status()
                .unwrap()
                .success()
        )
    };
    on_host(
        "git init -q; git add -A; git -c user.name=t -c user.email=t@example.com commit -qm first",
    );

    let client =
        Client::stdio(daemon.command(&["mcp", "--share", repo.to_str().unwrap()])).initialized();
    let sandbox = Sandbox::create(client, json!({"image": "full"}));
    sandbox.call(
        "writeSandboxFiles",
        json!({"file_list": [{"save_path": "app", "file": format!("file://{}", repo.display())}]}),
    );
    let serve = || {
        sandbox.call("runCommand", json!({"cmd": "npm start", "cwd": "app", "wait_for_port": 3000}))
    };
    let server = serve();
    assert_eq!(sandbox.output("curl -s localhost:3000/you"), "Helo, you");
    check(&sandbox.command("cd app && npm test"), json!({"status": "failed"}));

    has(
        text(&sandbox.call("readSandboxFile", json!({"path": "app/server.js"}))["content"]),
        "Helo",
    );
    sandbox.call(
        "editSandboxFile",
        json!({"path": "app/server.js", "old_text": "Helo", "new_text": "Hello"}),
    );
    sandbox.on_job("controlJob", &server, json!({"signal": "kill"}));
    check(&serve(), json!({"port_ready": true}));
    assert_eq!(sandbox.output("curl -s localhost:3000/you"), "Hello, you");
    sandbox.output("cd app && npm test && git diff > ~/fix.patch");

    let patch = sandbox.call("downloadSandboxFiles", json!({"path": "fix.patch"}));
    on_host(&format!("git apply {}", patch["files"][0]["host_path"]));
    assert_eq!(
        fs::read_to_string(repo.join("server.js")).unwrap(),
        SERVER.replace("Helo", "Hello")
    );
}

#[test]
fn analysing_a_data_set() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    let rows: String = (0..200)
        .map(|x| format!("{},{x},{}\n", ["东京", "Köln"][x % 2], 3 * x + 2 + x % 2))
        .collect();
    sandbox.write("sales.csv", &format!("city,x,y\n{rows}"));
    has(
        text(
            &sandbox.python("import pandas as pd\ndf = pd.read_csv('sales.csv')\ndf.describe()")["value"],
        ),
        "200.0",
    );
    let (_, charts) =
        sandbox.pictures("runCode", json!({"code": "df.groupby('city').y.sum().plot.bar()"}));
    assert_eq!(charts.len(), 1);

    let slow = sandbox.call(
        "runCode",
        json!({"code": "open('begun', 'w')\nwhile True: df.apply(str, axis=1)", "wait": 0}),
    );
    sandbox.await_file("begun");
    sandbox.on_job("controlJob", &slow, json!({"signal": "interrupt"}));
    check(
        &sandbox.on_job("readJob", &slow, json!({})),
        json!({"status": "killed", "state_lost": null}),
    );

    let fit = "fit <- lm(y ~ x + city, read.csv('sales.csv'))\nwrite.csv(coef(fit), 'fit.csv')\nround(coef(fit)[['x']], 6)";
    check(&sandbox.cell("r", fit), json!({"value": "[1] 3"}));
    let save = "with pd.ExcelWriter('report.xlsx') as book:\n    df.to_excel(book, sheet_name='data')\n    pd.read_csv('fit.csv').to_excel(book, sheet_name='fit')";
    check(&sandbox.python(save), json!({"status": "ok"}));
    let workbook = sandbox.call("downloadSandboxFiles", json!({"path": "report.xlsx"}));
    let sheets = daemon
        .program("unzip")
        .args(["-p", text(&workbook["files"][0]["host_path"]), "xl/workbook.xml"])
        .output()
        .unwrap();
    has(String::from_utf8_lossy(&sheets.stdout), "name=\"fit\"");
}
