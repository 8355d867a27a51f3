//! Turns the parser's instructions into ours, and refuses what a build here cannot do.

use parse_dockerfile::{
    self as parser, Flag, Instruction as Parsed, JsonOrStringArray, UnescapedString,
};

use super::lines::{self, HereDoc, Line};
use super::{
    Command, Copy, Dockerfile, Error, Instruction, Mount, Run, Source, Stage, Step, words,
};

const MAX_STAGES: usize = 100;
/// Stands for `<<` while the parser reads a line, so that it looks for no here-document.
const MARKER: &str = "\u{e000}";

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let comments = text.lines().take_while(|line| line.starts_with('#'));
        let directives = comments.chain(["FROM scratch"]).collect::<Vec<_>>().join("\n");
        let directives = parser::parse(&directives)
            .map_err(|error| Error { line: error.line(), message: format!("{error:#}") })?
            .parser_directives;
        let escape = directives.escape.map_or('\\', |escape| escape.value.value);

        let mut file = Self { escape, args: Vec::new(), stages: Vec::new() };
        for line in lines::split(&text, escape)? {
            let number = line.number;
            file.add(line).map_err(|message| Error { line: number, message })?;
        }
        match file.stages.is_empty() {
            true => Err(Error { line: 1, message: "there is no FROM; start with one".into() }),
            false => Ok(file),
        }
    }

    fn add(&mut self, Line { number: line, text, here_docs }: Line) -> Result<(), String> {
        let masked = if here_docs.is_empty() { text.clone() } else { text.replace("<<", MARKER) };
        let source = format!("# escape={}\nFROM scratch\n{masked}\n", self.escape);
        let parsed =
            parser::parse(&source).map_err(|error| format!("{error:#}, in {text:.100}"))?;
        let parsed = parsed.instructions.into_iter().nth(1).ok_or("it has no instruction")?;
        match (parsed, self.stages.last_mut()) {
            (Parsed::From(from), _) => {
                let name = from.as_.map(|(_, name)| name.value.to_lowercase());
                if name.is_some() && self.stages.iter().any(|stage| stage.name == name) {
                    return Err("an earlier stage has that name; choose another".into());
                }
                if self.stages.len() == MAX_STAGES {
                    return Err(format!("a Dockerfile may have {MAX_STAGES} stages; split it"));
                }
                let mut platform = None;
                for (flag, value) in flags(&from.options) {
                    match flag {
                        "platform" => platform = Some(value),
                        _ => return Err(unsupported_flag(flag)),
                    }
                }
                let image = from.image.value.into();
                self.stages.push(Stage { line, name, image, platform, steps: Vec::new() });
            }
            (Parsed::Arg(arg), None) => self.args.push((line, arg.arguments.value.into())),
            (_, None) => return Err("only ARG may come before the first FROM".into()),
            (parsed, Some(stage)) => {
                stage.steps.push(Step { line, text, instruction: convert(parsed, here_docs)? })
            }
        }
        Ok(())
    }
}

fn convert(parsed: Parsed, here_docs: Vec<HereDoc>) -> Result<Instruction, String> {
    Ok(match parsed {
        Parsed::Run(it) => Instruction::Run(run(&it.options, &it.arguments, here_docs)?),
        Parsed::Copy(it) => copy(false, &it.options, (&it.src, &it.dest), here_docs)?,
        Parsed::Add(it) => copy(true, &it.options, (&it.src, &it.dest), here_docs)?,
        Parsed::Env(it) => Instruction::Env(it.arguments.value.into()),
        Parsed::Arg(it) => Instruction::Arg(it.arguments.value.into()),
        Parsed::Label(it) => Instruction::Label(it.arguments.value.into()),
        Parsed::Workdir(it) => Instruction::Workdir(it.arguments.value.into()),
        Parsed::User(it) => Instruction::User(it.arguments.value.into()),
        Parsed::Shell(it) => Instruction::Shell(strings(&it.arguments)),
        Parsed::Cmd(it) => Instruction::Cmd(command(&it.arguments)?),
        Parsed::Entrypoint(it) => Instruction::Entrypoint(command(&it.arguments)?),
        Parsed::Expose(it) => Instruction::Expose(strings(&it.arguments)),
        Parsed::Stopsignal(it) => Instruction::StopSignal(it.arguments.value.into()),
        Parsed::Volume(it) => Instruction::Volume(match &it.arguments {
            JsonOrStringArray::Json(paths) => strings(&paths.value),
            JsonOrStringArray::String(paths) => strings(paths),
        }),
        Parsed::Healthcheck(_) | Parsed::Maintainer(_) => Instruction::Ignored,
        _ => return Err("cryobox does not support this instruction; remove it".into()),
    })
}

fn run(options: &[Flag], given: &parser::Command, here_docs: Vec<HereDoc>) -> Result<Run, String> {
    let command = match (command(given)?, &here_docs[..]) {
        (Command::Shell(line), [HereDoc { text, .. }]) if is_only_marker(&line) => {
            let form = if text.starts_with("#!") { Command::Script } else { Command::Shell };
            form(text.clone())
        }
        (Command::Shell(line), [_, ..]) => {
            let bodies: String = here_docs.iter().map(|it| &*it.raw).collect();
            Command::Shell(format!("{}\n{bodies}", line.replace(MARKER, "<<")))
        }
        (command, _) => command,
    };
    let mut run = Run { command, mounts: Vec::new(), has_network: true };
    for (flag, value) in flags(options) {
        match (flag, &*value) {
            ("mount", _) => run.mounts.extend(Mount::parse(&value)?),
            ("network", "none") => run.has_network = false,
            ("network", "default") | ("security", "sandbox") => {}
            _ => return Err(unsupported_flag(&format!("{flag}={value}"))),
        }
    }
    Ok(run)
}

fn is_only_marker(line: &str) -> bool {
    line.strip_prefix(MARKER).is_some_and(|name| words::split(name, '\\').len() == 1)
}

fn copy(
    is_add: bool,
    options: &[Flag],
    (sources, destination): (&[parser::Source], &UnescapedString),
    here_docs: Vec<HereDoc>,
) -> Result<Instruction, String> {
    let destination = destination.value.to_string();
    let (mut copy, mut here_docs) =
        (Copy { is_add, destination, ..Copy::default() }, here_docs.into_iter());
    for source in sources {
        let parser::Source::Path(path) = source else { return Err("that is no source".into()) };
        copy.sources.push(
            match path.value.starts_with(MARKER).then(|| here_docs.next()).flatten() {
                Some(HereDoc { name, text, expands, .. }) => {
                    Source::HereDoc { name, text, expands }
                }
                None => Source::Path(path.value.to_string()),
            },
        );
    }
    for (flag, value) in flags(options) {
        match flag {
            "from" if !is_add => copy.from = Some(value),
            "checksum" if is_add => copy.checksum = Some(value),
            "chown" => copy.chown = Some(value),
            "chmod" => copy.chmod = Some(value),
            // It changes only how Docker caches the layer.
            "link" => {}
            _ => return Err(unsupported_flag(flag)),
        }
    }
    Ok(Instruction::Copy(copy))
}

fn command(command: &parser::Command) -> Result<Command, String> {
    match command {
        parser::Command::Exec(words) => Ok(Command::Exec(strings(&words.value))),
        parser::Command::Shell(line) => Ok(Command::Shell(line.value.into())),
        _ => Err("cryobox does not support this form of command".into()),
    }
}

fn flags<'a>(options: &'a [Flag]) -> impl Iterator<Item = (&'a str, String)> {
    let value = |flag: &Flag| flag.value.as_ref().map(|it| it.value.to_string());
    options.iter().map(move |flag| (&*flag.name.value, value(flag).unwrap_or_default()))
}

fn strings(words: &[UnescapedString]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

fn unsupported_flag(flag: &str) -> String {
    format!("cryobox does not support --{flag:.100} here; do without it")
}
