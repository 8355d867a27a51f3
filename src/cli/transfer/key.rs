//! Encryption with age. One file serves both ways, and without one, data passes as it is.

use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use age::{DecryptError, Decryptor, Encryptor, IdentityFile, NoCallbacks};
use anyhow::{Context, Result, anyhow};

use crate::util::text_file;

/// The text of an identity file.
#[derive(Clone)]
pub struct Key(Option<Arc<str>>);

impl Key {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self(None)) };
        let load = || {
            let text = text_file::read(path)?;
            let text: String = text.lines().flat_map(|line| [line.trim(), "\n"]).collect();
            encryptor(&text).map(|_| Self(Some(text.into())))
        };
        load().with_context(|| {
            format!("cannot use the key in {path:?}; make one with `age-keygen -o FILE`")
        })
    }

    /// Has `write` write to `output`.
    pub fn encrypt(
        &self,
        mut output: impl Write,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let Some(text) = &self.0 else {
            return Ok(write(&mut output).and_then(|()| output.flush())?);
        };
        let mut encrypted = encryptor(text)?.wrap_output(output)?;
        write(&mut encrypted)?;
        Ok(encrypted.finish()?.flush()?)
    }

    pub fn decrypt<'a>(&self, input: impl Read + Send + 'a) -> Result<Box<dyn Read + Send + 'a>> {
        let Some(text) = &self.0 else { return Ok(Box::new(input)) };
        let identities = parse(text)?.into_identities()?;
        let identities = identities.iter().map(|identity| &**identity as &dyn age::Identity);
        match Decryptor::new(input).and_then(|decryptor| decryptor.decrypt(identities)) {
            Ok(plain) => Ok(Box::new(plain)),
            Err(DecryptError::NoMatchingKeys) => Err(anyhow!("it was encrypted with another key")),
            Err(DecryptError::InvalidHeader) => {
                Err(anyhow!("it is not encrypted; leave --key out"))
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn parse(text: &str) -> io::Result<IdentityFile<NoCallbacks>> {
    IdentityFile::from_buffer(text.as_bytes())
}

fn encryptor(text: &str) -> Result<Encryptor> {
    let recipients = parse(text)?.to_recipients()?;
    Ok(Encryptor::with_recipients(recipients.iter().map(|it| &**it as &dyn age::Recipient))?)
}
