use std::path::Path;

use proptest::prelude::*;

use super::ignore::Ignore;
use super::words::Scope;
use super::*;
use crate::util::testing::seeded;
use crate::wire::Envs;

fn variables() -> Envs {
    [("A", "1"), ("EMPTY", ""), ("V", "3.11.4"), ("P", "a/b/c")]
        .map(|(name, value)| (name.into(), value.into()))
        .into()
}

fn command(text: &str) -> Command {
    let mut file = Dockerfile::parse(&format!("FROM a\n{text}\nUSER after")).unwrap();
    assert_eq!(file.stages[0].steps.len(), 2, "{text}");
    match file.stages[0].steps.remove(0).instruction {
        Instruction::Run(run) => run.command,
        other => panic!("{other:?}"),
    }
}

#[test]
fn words_expand_as_in_docker() {
    let scope = Scope { variables: &variables(), escape: '\\', expanded: &Default::default() };
    for (word, meant) in [
        ("$A${A}x$Ax", "11x"),
        (r#""$A b" '$A' \$A $"#, "1 b $A $A $"),
        (r#""a\"\n""#, r#"a"\n"#),
        ("${NO:-d}${EMPTY:-d}${EMPTY-d}${A:-d}", "dd1"),
        ("${NO:+p}${EMPTY:+p}${EMPTY+q}${A:+$V}", "q3.11.4"),
        ("${NO:-${NO:-'}'}}", "}"),
        ("${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V#x} ${P##*/}", "3.11 3 11.4 4 3.11.4 c"),
        ("${V/./-} ${V//./} ${V//1*/x}", "3-11.4 3114 3.x"),
    ] {
        assert_eq!(scope.expand(word).as_deref(), Ok(meant));
    }
    for word in ["'a", "${A", "${}", "${A^}", "${NO:?say}", &"${NO:-".repeat(10_000)] {
        assert!(scope.expand(word).is_err(), "{word:.40}");
    }
    let pairs = |text| scope.pairs(text).map(|pairs| format!("{pairs:?}"));
    assert_eq!(
        pairs(r#"a="b c" d=$A\ e f="#).unwrap(),
        r#"[("a", "b c"), ("d", "1 e"), ("f", "")]"#
    );
    assert_eq!(pairs("a  b = $A").unwrap(), r#"[("a", "b = 1")]"#);
    assert!(pairs("a").is_err() && pairs("a=b c").is_err());
}

#[test]
fn continued_lines_and_here_documents_reach_the_shell_as_in_docker() {
    let shell = |text: &str| Command::Shell(text.into());
    for (text, meant) in [
        ("RUN a \\ \n# why\n\n  b", shell("a   b")),
        ("run <<EOF\na\n# kept\nEOF", shell("a\n# kept\n")),
        ("RUN <<-'E'\n\t#!/bin/a\n\tE", Command::Script("#!/bin/a\n".into())),
        (
            "RUN cat <<A >f && cat << 'B'\n1\nA\n2\nB",
            shell("cat <<A >f && cat << 'B'\n1\nA\n2\nB\n"),
        ),
        ("RUN echo $((1 << A)) '<<A' && cat <<<A", shell("echo $((1 << A)) '<<A' && cat <<<A")),
        (r#"RUN ["a", "\u0062"]"#, Command::Exec(vec!["a".into(), "b".into()])),
        ("RUN [ -f a ]", shell("[ -f a ]")),
    ] {
        assert_eq!(command(text), meant);
    }
}

#[test]
fn a_file_from_windows_is_the_same() {
    let text = "# escape=`\nARG A\nFROM a AS B\nRUN a `\n b\nCOPY <<EOF c\\d\ntext\nEOF\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let file = Dockerfile::parse(text).unwrap();
    assert_eq!((file.escape, file.stages[0].steps.len()), ('`', 2));
    assert_eq!(Dockerfile::parse(&windows).unwrap(), file);
}

#[test]
fn what_cannot_be_built_is_refused_with_its_line() {
    for (text, line) in [
        ("", 1),
        ("\nRUN a", 2),
        ("FROM a\n\nRUNN a", 3),
        ("FROM a\nRUN a \\\n b\nONBUILD RUN a", 4),
        ("FROM a\nCOPY --parents a b", 2),
        ("FROM a\nCOPY a", 2),
        ("FROM a\nRUN --network=host a", 2),
        ("FROM a\nRUN --mount=type=secret,id=a,required a", 2),
        ("FROM a\nRUN --mount=type=cache a", 2),
        ("FROM a\nRUN <<EOF\na", 2),
        ("FROM a AS b\nFROM a as B", 2),
    ] {
        assert_eq!(Dockerfile::parse(text).unwrap_err().line, line, "{text}");
    }
}

#[test]
fn the_last_pattern_that_matches_decides_what_is_ignored() {
    let rules = "# a\n*.md\n!README.md\n/build/\n**/*.pyc\n**.log\n docs \n!docs/keep\n{a,b}";
    let ignore = Ignore::parse(rules).unwrap();
    for path in ["a.md", "build/a/b", "a/b.pyc", "c.pyc", "a/b.log", "docs/a", "{a,b}"] {
        assert!(ignore.has(Path::new(path)), "{path}");
    }
    for path in ["README.md", "a/b.md", "a/build", "docs/keep/a", "a", "# a"] {
        assert!(!ignore.has(Path::new(path)), "{path}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_is_read_or_refused_with_one_of_its_lines(
        text in "(FROM|RUN|COPY|ENV|<<|<<-|EOF|--mount=|\\$\\{|[ \n\\\\\"'#%/:}A\\[\\],=é]){0,30}"
    ) {
        let _may_fail = Scope { variables: &variables(), escape: '\\', expanded: &Default::default() }.pairs(&text);
        if let Err(error) = Dockerfile::parse(&format!("FROM a\n{text}")) {
            prop_assert!((2..=text.lines().count() + 1).contains(&error.line));
        }
    }
}
