//! The value of RUN's `--mount`.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MountKind {
    /// Files of the context, a stage or an image.
    #[default]
    Bind,
    /// Files that last from one build to the next.
    Cache,
    /// An empty folder.
    Tmpfs,
}

/// What a step writes below `target` is in no layer.
#[derive(Debug, Default, PartialEq)]
pub struct Mount {
    pub kind: MountKind,
    pub target: String,
    pub from: Option<String>,
    pub source: Option<String>,
    /// These are for a cache.
    pub id: Option<String>,
    pub uid: Option<String>,
    pub gid: Option<String>,
    pub mode: Option<String>,
}

impl Mount {
    /// None for a secret or an SSH agent that the step can do without, as under a Docker that is
    /// given none.
    pub fn parse(text: &str) -> Result<Option<Self>, String> {
        let fields = text.trim_matches('"').split(',');
        let fields: Vec<_> = fields.map(|it| it.split_once('=').unwrap_or((it, "true"))).collect();
        let kind = match fields.iter().find(|(key, _)| *key == "type").map(|(_, kind)| *kind) {
            None | Some("bind") => MountKind::Bind,
            Some("cache") => MountKind::Cache,
            Some("tmpfs") => MountKind::Tmpfs,
            Some("secret" | "ssh") if !fields.contains(&("required", "true")) => return Ok(None),
            Some(kind) => {
                return Err(format!("cryobox has no mount of type {kind:.40}; do without it"));
            }
        };
        let mut mount = Self { kind, ..Self::default() };
        for (key, value) in fields {
            let value = value.to_owned();
            match (&*key.to_lowercase(), kind) {
                ("target" | "dst" | "destination", _) => mount.target = value,
                ("source" | "src", MountKind::Bind) => mount.source = Some(value),
                ("from", MountKind::Bind) => mount.from = Some(value),
                ("id", _) => mount.id = Some(value),
                ("uid", _) => mount.uid = Some(value),
                ("gid", _) => mount.gid = Some(value),
                ("mode", _) => mount.mode = Some(value),
                // Each step has its own copy of a mount, and may write to it.
                ("type" | "sharing" | "size" | "ro" | "readonly" | "rw" | "readwrite", _) => {}
                _ => return Err(format!("cryobox does not support {key:.40} in this mount")),
            }
        }
        match mount.target.is_empty() {
            true => Err("the mount has no target; add target=PATH".into()),
            false => Ok(Some(mount)),
        }
    }
}
