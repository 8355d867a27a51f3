//! Starts a command line in a fresh shell, or a program by itself.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::job::Job;
use super::output::OutputPipes;
use super::port::PortWatch;
use super::{Launcher, login, terminal};
use crate::guest::caller::Caller;
use crate::guest::pipe::InputPipe;
use crate::guest::spawn::{Program, memory_file};
use crate::guest::{Result, environment, refuse};
use crate::wire::{Command, Envs, RefusalKind, Remedy};

/// Linux refuses an argument over 128 KiB, so a longer line is read from a descriptor.
const MAX_ARGUMENT: usize = 100 << 10;
const LONG_LINE_FD: i32 = 9;

pub fn start(
    job: &mut Job,
    command: Command,
    mut envs: Envs,
    caller: &Caller,
    launcher: &Launcher,
) -> Result<()> {
    let cwd = working_folder(command.cwd.as_deref())?;
    let mut all_envs = launcher.envs_of(caller).into_owned();
    if command.terminal.is_some() {
        all_envs.retain(|name, value| !environment::UNATTENDED.contains(&(name, value)));
    }
    all_envs.extend(command.markers.clone());
    all_envs.append(&mut envs);
    let (name, path) = program(&command, &cwd, &all_envs)?;
    let failed = |error| refuse(format_args!("start {name}"), error);

    let script = (command.argv.is_empty() && command.line.len() > MAX_ARGUMENT)
        .then(|| memory_file(&command.line));
    let script = script.transpose().map_err(failed)?;
    let source = format!(". /proc/self/fd/{LONG_LINE_FD}");
    let line = if script.is_some() { &source } else { &command.line };
    let mut start_up = None;
    if command.is_login && name == "bash" && !all_envs.contains_key("BASH_ENV") {
        start_up = Some(memory_file(&login::start_up(&all_envs)).map_err(failed)?);
        all_envs.insert("BASH_ENV".into(), format!("/proc/self/fd/{}", login::START_UP_FD));
    }
    if command.terminal.is_some() && command.argv.iter().any(|argument| argument == "-l") {
        let restore = login::before_prompt(&all_envs);
        all_envs.entry("PROMPT_COMMAND".into()).or_insert(restore);
    }
    let argv = match &command.argv[..] {
        [] if command.is_login => vec![name, "-l", "-c", "--", line],
        [] => vec![name, "-c", "--", line],
        given => given.iter().map(String::as_str).collect(),
    };
    // These must be the user's, or the program could not open `/dev/stdout`.
    let opened = caller.during(|| match command.terminal {
        Some(size) => terminal::attach(job, size).map(|terminal| (Some(terminal), None)),
        None => open_stdio(job, &command).map(|stdio| (None, Some(stdio))),
    });
    let (terminal, stdio) = opened.flatten().map_err(failed)?;
    if let Some(text) = &command.stdin {
        job.feed(text.as_bytes())?;
    }
    if !command.keep_stdin {
        job.stdin.close();
    }
    job.port = command.port.map(PortWatch::watch);

    let stdio = stdio.iter().flatten().map(AsFd::as_fd).zip(0..);
    let files = [(&script, LONG_LINE_FD), (&start_up, login::START_UP_FD)];
    let files = files.into_iter().filter_map(|(file, fd)| Some((file.as_ref()?.as_fd(), fd)));
    let fds: Vec<_> = stdio.chain(files).collect();
    let terminal = terminal.as_deref();
    let program = Program {
        path: &path,
        argv: &argv,
        envs: &all_envs,
        cwd: &cwd,
        caller,
        fds: &fds,
        terminal,
    };
    let cgroup = launcher.cgroups.create().map_err(failed)?;
    job.begin(program.spawn(&cgroup).map_err(failed)?, Arc::new(cgroup));
    Ok(())
}

/// Its name and its path.
fn program<'a>(command: &'a Command, cwd: &Path, envs: &Envs) -> Result<(&'a str, PathBuf)> {
    let Some(name) = command.argv.first() else {
        let shell = ["bash", "sh"]
            .into_iter()
            .find_map(|it| Some((it, environment::find_program(it, envs)?)));
        let none = "this sandbox has neither bash nor sh; use an image with a shell";
        return shell.ok_or_else(|| RefusalKind::Invalid.because(none));
    };
    let on_path = || environment::find_on(envs.get("PATH")?, name);
    let path = if name.contains('/') {
        Some(cwd.join(name)).filter(|path| path.exists())
    } else {
        on_path()
    };
    path.map(|path| (&**name, path)).ok_or_else(|| {
        let refusal = RefusalKind::NotFound.because(format!("the sandbox has no program {name:?}"));
        refusal.with(Remedy::UseShell)
    })
}

pub fn working_folder(cwd: Option<&str>) -> Result<PathBuf> {
    let Some(path) = cwd.map(environment::resolve) else { return Ok(environment::workdir()) };
    if path.is_dir() {
        return Ok(path);
    }
    let message = format!("cwd {path:?} is not a folder");
    Err(RefusalKind::NotFound.because(message).with(Remedy::CreateWorkingFolder))
}

fn open_stdin(job: &mut Job, command: &Command) -> io::Result<OwnedFd> {
    if command.stdin.is_none()
        && !command.keep_stdin
        && let Ok(null) = File::open("/dev/null")
    {
        return Ok(null.into());
    }
    let reader;
    (job.stdin, reader) = InputPipe::open()?;
    Ok(reader.into())
}

fn open_stdio(job: &mut Job, command: &Command) -> io::Result<[OwnedFd; 3]> {
    let (pipes, [stdout, stderr]) = OutputPipes::open()?;
    job.pipes = pipes;
    Ok([open_stdin(job, command)?, stdout.into(), stderr.into()])
}
