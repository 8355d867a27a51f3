//! The configuration file. Every setting has a default, so none is needed.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::unistd::{Gid, Group};
use serde::Deserialize;
use toml::de::DeTable;

use crate::api::http;
use crate::engine::{
    ClusterSettings, Limits, MIN_RESOURCES, NetworkSettings, PoolSettings, Share, StorageSetting,
    check_envs,
};
use crate::util::text_file;
use crate::wire::NetworkMode;
const TEN_YEARS: f64 = 3650.0 * 86_400.0;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub default_image: Option<String>,
    /// Members of this group may use the daemon, beside its own user.
    socket_group: Option<String>,
    /// Lets gVisor's kernel read the image itself, rather than through its file proxy.
    pub directfs: bool,
    pub storage: StorageSetting,
    /// In seconds. Zero is never.
    hibernate_after: f64,
    pub autosave: bool,
    pub unpacked_mb: Option<u64>,
    pub min_free_memory_mb: Option<u64>,
    pool_size: Option<usize>,
    templates: bool,
    spares: usize,
    pub limits: Limits,
    pub network: NetworkSettings,
    pub http: http::Settings,
    pub cluster: Option<ClusterSettings>,
    /// By a token's name, the host's folders that it may mount.
    pub shares: BTreeMap<String, Vec<Share>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            default_image: None,
            socket_group: None,
            directfs: true,
            storage: StorageSetting::Auto,
            hibernate_after: 300.0,
            autosave: true,
            unpacked_mb: None,
            min_free_memory_mb: None,
            pool_size: None,
            templates: true,
            spares: 2,
            limits: Limits::default(),
            network: NetworkSettings::default(),
            http: Default::default(),
            cluster: None,
            shares: BTreeMap::new(),
        }
    }
}

impl Config {
    /// Reads and validates a file. Some settings are valid only for a daemon that runs `as_root`.
    pub fn load(path: &Path, as_root: bool) -> Result<Self> {
        let read = || {
            let text = text_file::read(path)?;
            let config: Self = toml::from_str(&text).map_err(|error| {
                let looks_pasted = text.contains(['“', '”', '‘', '’', '\u{a0}']);
                let hint =
                    "if an editor has put in curly quotes or non-breaking spaces, type plain ones";
                let error = without_passwords(&error.to_string());
                anyhow::anyhow!("{error}{}", if looks_pasted { hint } else { "" })
            })?;
            let is_exposed = config.cluster.as_ref().is_some_and(|it| it.has_password())
                && std::fs::metadata(path)?.permissions().mode() & 0o004 != 0;
            let exposure = is_exposed.then(|| {
                let rule = "has a password, and every user can read this file; give the password \
                            in the variable PGPASSWORD instead, or run `chmod o-r` on the file";
                ("cluster.database", rule.into())
            });
            match config.first_invalid(as_root).or(exposure) {
                Some((key, rule)) => {
                    bail!("line {}: {key} {rule}", line_of(&text, key).unwrap_or(1))
                }
                None => Ok(config),
            }
        };
        read().with_context(|| format!("cannot use the configuration in {path:?}"))
    }

    pub fn socket_group(&self) -> Option<Gid> {
        let name = self.socket_group.as_ref()?;
        let named = Group::from_name(name).ok().flatten().map(|group| group.gid);
        named.or(name.parse().ok().map(Gid::from_raw))
    }

    pub fn hibernate_after(&self) -> Option<Duration> {
        Some(Duration::from_secs_f64(self.hibernate_after)).filter(|after| !after.is_zero())
    }

    pub fn pool(&self) -> PoolSettings {
        PoolSettings { size: self.pool_size, templates: self.templates, spares: self.spares }
    }

    /// The first key whose value cannot be used, and the rule that it breaks.
    fn first_invalid(&self, as_root: bool) -> Option<(&'static str, String)> {
        self.out_of_range()
            .or_else(|| self.inconsistent(as_root).map(|(key, rule)| (key, rule.into())))
    }

    fn out_of_range(&self) -> Option<(&'static str, String)> {
        let (limits, size) = (&self.limits, |size: Option<u64>| size.map(|size| size as f64));
        let (memory, disk, any) =
            (MIN_RESOURCES.memory_mb as f64, MIN_RESOURCES.disk_mb as f64, f64::INFINITY);
        let ranges = [
            ("hibernate_after", Some(self.hibernate_after), 0.0, TEN_YEARS),
            ("pool_size", self.pool_size.map(|size| size as f64), 0.0, 1000.0),
            ("spares", Some(self.spares as f64), 0.0, 16.0),
            ("limits.max_alive_time", Some(limits.max_alive_time), 1.0, TEN_YEARS),
            ("limits.max_idle_time", limits.max_idle_time, 1.0, TEN_YEARS),
            ("limits.cpus", limits.cpus, MIN_RESOURCES.cpus, any),
            ("limits.memory_mb", size(limits.memory_mb), memory, any),
            ("limits.owner_memory_mb", size(limits.owner_memory_mb), memory, any),
            ("limits.disk_mb", Some(limits.disk_mb as f64), disk, any),
            ("limits.owner_disk_mb", size(limits.owner_disk_mb), disk, any),
        ];
        ranges.into_iter().find_map(|(key, value, least, most)| match value? {
            value if (least..=most).contains(&value) => None,
            _ if most == any => Some((key, format!("must be at least {least}"))),
            _ => Some((key, format!("must be from {least} to {most}"))),
        })
    }

    fn inconsistent(&self, as_root: bool) -> Option<(&'static str, &'static str)> {
        let (network, shared) = (&self.network, self.socket_group.is_some());
        let root_only = "needs a daemon that runs as root; remove it";
        let rules = [
            (
                network.allow_hosts.is_empty() || network.ceiling == NetworkMode::Allowlist,
                "network.allow_hosts",
                "counts only with ceiling = \"allowlist\"; set that, or remove it",
            ),
            (
                check_envs(&network.envs).is_ok(),
                "network.envs",
                "must have variables' names as keys, and at most 512 KiB",
            ),
            (as_root || !shared, "socket_group", root_only),
            (as_root || self.directfs, "directfs", root_only),
            (as_root || self.storage != StorageSetting::Host, "storage", root_only),
            (
                !shared || self.socket_group().is_some(),
                "socket_group",
                "is not a group on this host; create it with groupadd",
            ),
        ];
        rules
            .into_iter()
            .find(|(holds, ..)| !holds)
            .map(|(_, key, rule)| (key, rule))
            .or_else(|| self.http.first_invalid())
            .or_else(|| self.cluster.as_ref()?.first_invalid())
    }
}

fn line_of(text: &str, dotted_key: &str) -> Option<usize> {
    let root = DeTable::parse(text).ok()?;
    let (mut table, mut start) = (Some(root.get_ref()), 0);
    for key in dotted_key.split('.') {
        let value = table?.get(key)?;
        (table, start) = (value.get_ref().as_table(), value.span().start);
    }
    Some(text[..start].matches('\n').count() + 1)
}

/// An error quotes its line, which may have a URL.
fn without_passwords(error: &str) -> String {
    let hide = |line: &str| {
        let (before, rest) = line.split_once("://")?;
        Some(format!("{before}://...@{}", rest.rsplit_once('@')?.1))
    };
    error.split_inclusive('\n').map(|line| hide(line).unwrap_or(line.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(bytes: &[u8]) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Config::load(file.path(), true).map_err(|error| format!("{error:#}"))
    }

    /// The same text, as various editors would save it.
    fn saved(text: &str) -> [Vec<u8>; 5] {
        let utf16 = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        [
            text.into(),
            utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            utf16.into(),
            text.replace('\n', "\r").into(),
            text.chars().map(|latin1| latin1 as u8).collect(),
        ]
    }

    #[test]
    fn a_file_is_read_whichever_editor_saved_it() {
        for bytes in saved("hibernate_after = 5 # größe\n[limits]\ncpus = 1") {
            let config = load(&bytes).unwrap();
            assert_eq!((config.hibernate_after, config.limits.cpus), (5.0, Some(1.0)));
        }
    }

    #[test]
    fn an_error_names_the_line_and_the_key() {
        for line in ["cpus = 0", "cpus = \"two\"", "cpu = 1", "cpus = 1,5", "cpus: 1"] {
            for bytes in saved(&format!("# größe\n[limits]\n{line}\n")) {
                let error = load(&bytes).err().unwrap();
                assert!(error.contains("line 3") && error.contains(&line[..3]), "{error}");
            }
        }
        assert!(load("default_image = “base”".as_bytes()).err().unwrap().contains("curly"));
    }

    #[test]
    fn the_databases_password_is_neither_left_in_the_open_nor_quoted() {
        let rest = "bucket = 's3://b/c'\naddress = 'a.example.com:8751'";
        let text = format!("[cluster]\ndatabase = 'postgres://u:hidden@db.example.com/x'\n{rest}");
        for wrong in [text.replace("x'", "x"), text.replace("database", "databse")] {
            let error = load(wrong.as_bytes()).err().unwrap();
            assert!(error.contains("line 2") && !error.contains("hidden"), "{error}");
        }
        let error = load(text.replace("/x", "/x?sslmode=verify_full").as_bytes()).err().unwrap();
        assert!(error.contains("has a parameter"), "{error}");
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        assert!(Config::load(file.path(), true).is_ok());
        std::fs::set_permissions(&file, PermissionsExt::from_mode(0o644)).unwrap();
        let error = format!("{:#}", Config::load(file.path(), true).err().unwrap());
        assert!(error.contains("line 2") && error.contains("PGPASSWORD"), "{error}");
    }

    #[test]
    fn the_shipped_file_works_with_every_example_switched_on() {
        let text = include_str!("../../scripts/config.toml")
            .replace("\"cryobox\"", "\"0\"")
            .replace("= \"public\"", "= \"allowlist\"");
        let config = load(text.replace("\n#", "\n").replace("\n ", "\n# ").as_bytes()).unwrap();
        assert_eq!(config.limits.owner_disk_mb, Some(51200));
    }
}
