//! `cryobox setup`: runs the checkout's own set-up scripts, which the program carries with it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};

use crate::daemon::Options;

static FOLDERS: [(&str, Dir); 2] = [
    ("scripts", include_dir!("$CARGO_MANIFEST_DIR/scripts")),
    ("images", include_dir!("$CARGO_MANIFEST_DIR/images")),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// The images to build: base, python, node, r, java, go, rust, full, or all [default: python]
    #[arg(value_name = "IMAGE")]
    images: Vec<String>,
    /// Keep the runsc that is installed, or take Debian's, rather than get gVisor's own release
    #[arg(long)]
    debian_runsc: bool,
    /// Build an image again although its recipe is unchanged, to get Debian's updates
    #[arg(long)]
    rebuild: bool,
}

pub fn setup(arguments: Arguments, options: &Options) -> Result<ExitCode> {
    let folder = tempfile::Builder::new().prefix("cryobox-setup-").tempdir()?;
    for (name, content) in &FOLDERS {
        fs::create_dir(folder.path().join(name))?;
        content.extract(folder.path().join(name)).context("cannot unpack the set-up scripts")?;
    }
    // Without root, mmdebstrap runs the recipes as another user.
    for entry in walkdir::WalkDir::new(&folder) {
        fs::set_permissions(entry?.path(), Permissions::from_mode(0o755))?;
    }
    let status = Command::new("bash")
        .arg(folder.path().join("scripts/setup.sh"))
        .args(arguments.debian_runsc.then_some("--debian-runsc"))
        .args(arguments.rebuild.then_some("--rebuild"))
        .args(arguments.images)
        .env("CRYOBOX", std::env::current_exe()?)
        .envs(options.variables())
        .status()
        .context("cannot run bash, which the set-up needs; install it")?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
