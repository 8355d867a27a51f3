//! Puts remedies into the words of each API. Only here do errors and notes get a tool's name.

use crate::service::Error;
use crate::wire::{Note, Remedy};

#[derive(Clone, Copy)]
pub enum Wording {
    /// For a caller of MCP's tools, on any transport.
    Tools,
    /// For a person at the command line.
    Commands,
    /// For a person at the console.
    Console,
}

const PRUNE: &str = "`cryobox prune` removes sandboxes and snapshots that are no longer used";

impl Wording {
    pub fn note(self, Note { text, remedy }: Note) -> String {
        let Some(remedy) = remedy else { return text };
        let advice = match self {
            Self::Tools => for_tools(remedy),
            Self::Commands => for_commands(remedy),
            Self::Console => for_console(remedy),
        };
        let text = format!("{text}; {advice}");
        if pruning_helps(remedy) { format!("{text}. {PRUNE}") } else { text }
    }

    pub fn notes(self, notes: Vec<Note>) -> Vec<String> {
        notes.into_iter().map(|note| self.note(note)).collect()
    }

    /// Folds the error's remedy and notes into its message. Doing this twice changes nothing.
    pub fn error(self, Error { code, message, remedy, notes, is_move }: Error) -> Error {
        let mut message = self.note(Note { text: message, remedy });
        self.notes(notes).iter().for_each(|note| message += &format!(". Note that {note}"));
        Error { is_move, ..code.because(message) }
    }
}

fn for_tools(remedy: Remedy) -> &'static str {
    use Remedy::*;
    match remedy {
        RunDoctor => "run `cryobox doctor` if it happens again",
        FreeHostDisk => "free some space and try again",
        FindSandbox => "see listSandboxes, or make one with createSandbox",
        CreateSandbox => "make a new one with createSandbox",
        KillSandboxes => "end some with killSandbox",
        FreeBudget => "end one with killSandbox, or free some in it",
        ExtendLifetime => "extend that with updateSandbox, or download what you need",
        RaiseMemory => "or raise memory_mb with updateSandbox",
        ReplaceSandbox => {
            "save what you need with downloadSandboxFiles, then use restoreSnapshot or a new sandbox"
        }
        Restart => "if that goes on, updateSandbox with restart boots it on its files",
        ReplaceCheckpoint => {
            "put the checkpoint back from a backup, or go on from another snapshot or a new sandbox"
        }
        FindSnapshot => "see listSnapshots",
        CreateSnapshot => "use createSnapshot for what matters",
        DeleteSnapshots => "remove some with deleteSnapshot",
        EnableNetwork => "updateSandbox can change that",
        AllowHost => "updateSandbox can add it",
        ClosePort => "close one with exposePort",
        EndJobs => "end some jobs with controlJob first",
        InterruptCell => "interrupt that with controlJob, or run the cell again with reset",
        ReadJob => "readJob wakes it",
        KeepStdinOpen => {
            "only a runCommand with background keeps it open, until close_stdin or the job's end"
        }
        CreateWorkingFolder => "create it first, or leave cwd out",
        UseShell => "for a command line, use: sh -c LINE",
        CheckPath => "check the path with listSandboxFiles",
        DeleteFiles => "delete some files first",
        UploadAsFile => "put the data in a file with writeSandboxFiles",
        UploadFromUrl => "to bring in what a URL names, pass it to writeSandboxFiles as file",
        CopyExactText => "copy it exactly, with its spaces and tabs, from readSandboxFile",
        EditWithCommand => "use sed with runCommand",
        ReadWithCommand => "see the rest with runCommand",
        InspectBinaryFile => "inspect it with runCommand, or use downloadSandboxFiles",
        ConvertEncoding => {
            "to read them, convert it with runCommand, as in: iconv -f cp1252 -t utf-8 FILE"
        }
    }
}

/// Remedies that have no command name a tool, which `cryobox call` can run.
fn for_commands(remedy: Remedy) -> &'static str {
    use Remedy::*;
    match remedy {
        FindSandbox => "see `cryobox ls`, or make one with `cryobox create`",
        CreateSandbox => "make a new one with `cryobox create`",
        KillSandboxes => "end some with `cryobox kill`",
        FreeBudget => "end one with `cryobox kill`, or free some in it",
        FindSnapshot => "see `cryobox snapshot ls`",
        DeleteSnapshots => "remove some with `cryobox snapshot rm`",
        CreateWorkingFolder => "create it first, or leave --workdir out",
        CheckPath => "check the path with `cryobox exec SANDBOX ls`",
        UploadAsFile => "put the data in a file with `cryobox cp`",
        other => for_tools(other),
    }
}

fn for_console(remedy: Remedy) -> &'static str {
    use Remedy::*;
    match remedy {
        FindSandbox => "see Sandboxes for those that you have",
        CreateSandbox => "make a new one under Sandboxes",
        KillSandboxes | FreeBudget => "kill some under Sandboxes",
        FindSnapshot => "see Snapshots for those that you have",
        DeleteSnapshots => "delete some under Snapshots",
        ClosePort => "close one under Ports",
        EndJobs => "stop some in the timeline first",
        CheckPath => "it may have been moved or removed, so reload the folder",
        InspectBinaryFile | ReadWithCommand | ConvertEncoding => "download it to see it all",
        other => for_commands(other),
    }
}

fn pruning_helps(remedy: Remedy) -> bool {
    use Remedy::*;
    matches!(remedy, FreeHostDisk | KillSandboxes | FreeBudget | DeleteSnapshots)
}
