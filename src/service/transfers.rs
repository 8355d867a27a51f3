//! Calls that move sandboxes and snapshots between hosts. Each writes or reads an archive on a
//! stream.

use std::os::unix::net::UnixStream;

use super::{Call, Code, ImportOptions, Owner, Result, TransferReport};
use crate::engine::{Export, Import, Transfer};

impl Call {
    pub async fn export(&self, id_or_name: &str, stream: UnixStream) -> Result<TransferReport> {
        self.set_subject(id_or_name);
        let export = Export::of_one(self.engine(), &self.owner, id_or_name).await?;
        // So that the caller hears of a crash, which may have cost what they mean to export.
        export
            .ids()
            .iter()
            .filter(|id| self.engine().sandboxes.get(&self.owner, id).is_some())
            .for_each(|id| self.set_target(id));
        self.write(export, stream).await
    }

    pub async fn back_up(&self, stream: UnixStream) -> Result<TransferReport> {
        self.require_admin("make a backup")?;
        self.write(
            Export::of_all(self.engine(), self.service.tokens.for_backup().await).await?,
            stream,
        )
        .await
    }

    pub async fn import(
        &self,
        options: ImportOptions,
        stream: UnixStream,
    ) -> Result<TransferReport> {
        if options.is_restore {
            self.require_admin("restore a backup")?;
        } else if !options.files_only {
            self.require_admin("import memory, which gVisor's kernel must trust").map_err(
                |error| {
                    error.code.because(format!(
                        "{} and --owner {}, or use --files-only",
                        error.message, self.owner
                    ))
                },
            )?;
        }
        let owner = options.owner.as_deref().map_or(Ok(self.owner.clone()), owner_named)?;
        if owner != self.owner {
            self.require_admin("import for another owner")?;
        }
        let work = move |transfer: &Transfer| Import::run(transfer, options);
        let (mut report, tokens) =
            Transfer::run(self.engine(), &owner, stream, &self.cancel, work).await?;
        self.add_affected(report.items.iter().map(|item| &item.id));
        for token in tokens {
            report.notes.extend(self.service.tokens.restore(token).await?.map(Into::into));
        }
        Ok(report)
    }

    async fn write(&self, export: Export, stream: UnixStream) -> Result<TransferReport> {
        Transfer::run(self.engine(), &self.owner, stream, &self.cancel, |transfer| {
            export.write(transfer)
        })
        .await
    }
}

fn owner_named(text: &str) -> Result<Owner> {
    text.parse()
        .map_err(|_| Code::InvalidArgument.because("write an owner as uid:NUMBER or token:NAME"))
}
