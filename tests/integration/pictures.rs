//! Pictures, and other rich output.

use serde_json::json;

use crate::support::*;

#[test]
fn a_chart_comes_once_with_its_glyphs_whether_or_not_it_is_shown() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    let run = |code: &str| sandbox.pictures("runCode", json!({"code": code}));
    let chart = "%matplotlib inline\nimport matplotlib.pyplot as plt\nfig, ax = plt.subplots(); ax.bar(['东京', 'Köln'], [1, 2])";
    for ending in ["", "\nplt.show()", "\nfig"] {
        let (result, pictures) = run(&format!("{chart}{ending}"));
        // matplotlib warns of each glyph that it has no font for.
        check(&result, json!({"status": "ok", "stderr": ""}));
        assert_eq!((pictures.len(), result["images"].as_array().unwrap().len()), (1, 1));
        assert!(run("1").1.is_empty());
    }
    assert_eq!(run("for n in (1, 2): plt.plot([n]); plt.show()").1.len(), 2);

    let (result, pictures) = run("plt.figure(figsize=(90, 3)); plt.plot([1, 2]);");
    assert_eq!(pictures[0].width(), 1568);
    let original = sandbox.output(&format!(
        "python3 -c 'import PIL.Image as I; print(I.open({}).width)'",
        result["images"][0]
    ));
    assert!(original.trim().parse::<u32>().unwrap() > 6000);
}

#[test]
fn pillow_and_r_pictures_come_too() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    let count = |language: &str, code: &str| {
        sandbox.pictures("runCode", json!({"language": language, "code": code})).1.len()
    };
    assert_eq!(
        count(
            "python",
            "import os; from PIL import Image\nnoise = Image.frombytes('RGB', (1500, 1500), os.urandom(6750000)); noise"
        ),
        1
    );
    assert_eq!(count("python", "small = noise.resize((9, 9)); small.show(); display(small)"), 2);
    assert_eq!(count("python", "for _ in range(9): display(small)"), 6);
    assert_eq!(count("r", "plot(1:5, main = '东京')"), 1);
    assert_eq!(count("r", "png('own.png'); plot(1); invisible(dev.off())"), 0);
    assert_eq!(count("r", "library(ggplot2); ggplot(mtcars, aes(wt, mpg)) + geom_point()"), 1);
}

#[test]
fn a_table_is_text_and_other_rich_output_is_a_named_file() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let table = sandbox
        .python("import pandas as pd\npd.DataFrame({f'column_{n}': [n] for n in range(12)})");
    check(&table, json!({"notes": null, "images": null}));
    assert_eq!(
        text(&table["value"])
            .lines()
            .map(|line| line.split_whitespace().count())
            .collect::<Vec<_>>(),
        [12, 13]
    );

    let html = sandbox.python("from IPython.display import HTML\nHTML('<b>hi</b>')");
    let path = text(&html["notes"][0]).rsplit(' ').next().unwrap();
    assert_eq!(sandbox.output(&format!("cat {path}")), "<b>hi</b>");
}

#[test]
fn only_a_sound_picture_of_a_sane_size_becomes_an_image_block() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let make = "from PIL import Image\nImage.new('RGB', (3000, 30)).save('wide.jpg'); Image.new('1', (30000, 30000)).save('bomb.png')\n\
                open('cut.png', 'wb').write(open('bomb.png', 'rb').read(60)); open('empty.png', 'w'); open('a.svg', 'w').write('<svg/>')";
    check(&sandbox.python(make), json!({"status": "ok"}));
    let read = |path: &str| sandbox.pictures("readSandboxFile", json!({"path": path}));
    assert_eq!(read("wide.jpg").1[0].width(), 1568);
    for (path, content, note) in [
        ("bomb.png", "", "too large"),
        ("cut.png", "", "damaged"),
        ("empty.png", "", "null"),
        ("a.svg", "<svg/>", "null"),
    ] {
        let (result, pictures) = read(path);
        assert!(pictures.is_empty() && result["content"] == content, "{result}");
        has(result["notes"].to_string(), note);
    }
    assert!(daemon.peak_mb() < 200);
}
