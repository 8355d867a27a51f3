//! A user of a guest, as its `/etc/passwd` and `/etc/group` describe them.

use std::path::{Path, PathBuf};

use super::HOME;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// None for an id that has no entry.
    pub name: Option<String>,
    pub home: String,
}

impl Account {
    /// `user` is a name or an id, and optionally `:` and a group, as for Docker. `read` gives a
    /// file's text, or nothing if there is no such file.
    pub fn find(user: &str, read: impl Fn(&str) -> String) -> Result<Self, String> {
        let (user, group) = user.split_once(':').map_or((user, None), |(u, g)| (u, Some(g)));
        let user = if user.is_empty() || user == "root" { "0" } else { user };
        let (passwd, groups) = (read("/etc/passwd"), read("/etc/group"));
        let mut account = match entries(&passwd).find(|entry| entry.is(user)) {
            Some(Entry { name, id: uid, rest }) => Self {
                uid,
                gid: rest.first().and_then(|gid| parse_id(gid)).unwrap_or_default(),
                groups: Vec::new(),
                name: Some(name.into()),
                home: rest.get(2).filter(|home| !home.is_empty()).unwrap_or(&"/").to_string(),
            },
            None => Self::unlisted(parse_id(user).ok_or_else(|| missing("user", user))?),
        };
        match group.filter(|group| !group.is_empty()) {
            Some(group) => {
                let listed = entries(&groups).find(|entry| entry.is(group)).map(|entry| entry.id);
                let id = listed.or(parse_id(if group == "root" { "0" } else { group }));
                account.gid = id.ok_or_else(|| missing("group", group))?;
            }
            None => {
                let is_member = |entry: &Entry| {
                    let mut members = entry.rest.first().into_iter().flat_map(|it| it.split(','));
                    members.any(|member| Some(member) == account.name.as_deref())
                };
                account.groups = entries(&groups).filter(is_member).map(|it| it.id).collect();
            }
        }
        Ok(account)
    }

    pub fn root(read: impl Fn(&str) -> String) -> Self {
        Self::find("0", read).unwrap_or(Self::unlisted(0))
    }

    /// The name that the text of `/etc/passwd` or `/etc/group` has for an id, or else the id.
    pub fn name_of(id: u32, text: &str) -> String {
        entries(text).find(|entry| entry.id == id).map_or(id.to_string(), |it| it.name.into())
    }

    pub fn is_root(&self) -> bool {
        (self.uid, self.gid) == (0, 0)
    }

    /// Makes a path absolute: `~` and relative paths mean `folder`.
    pub fn resolve(folder: &str, path: &str) -> PathBuf {
        let path = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
            _ => path,
        };
        Path::new(folder).join(path).components().collect()
    }

    fn unlisted(uid: u32) -> Self {
        let (name, home) = if uid == 0 { (Some("root".into()), HOME) } else { (None, "/") };
        Self { uid, gid: 0, groups: Vec::new(), name, home: home.into() }
    }
}

/// A line of either file.
struct Entry<'a> {
    name: &'a str,
    id: u32,
    rest: Vec<&'a str>,
}

impl Entry<'_> {
    fn is(&self, name_or_id: &str) -> bool {
        parse_id(name_or_id).map_or(self.name == name_or_id, |id| id == self.id)
    }
}

fn entries(text: &str) -> impl Iterator<Item = Entry<'_>> {
    text.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some(Entry { name: fields.next()?, id: parse_id(fields.nth(1)?)?, rest: fields.collect() })
    })
}

/// To the kernel, the highest id means "unchanged".
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn missing(kind: &str, name: &str) -> String {
    let name = format!("{name:.100}");
    format!("there is no {kind} {name:?}; add it with {kind}add, or give a number")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_as_docker_finds_it() {
        let read = |path: &str| match path {
            "/etc/passwd" => "root:x:0:0::/root:/bin/sh\r\n\ndev:x:7:8:D:/home/dev:/bin/sh".into(),
            _ => "dev:x:8:\nstaff:x:50:other,dev".to_owned(),
        };
        let find = |user| Account::find(user, read).map(|it| (it.uid, it.gid, it.groups, it.home));
        for (user, uid, gid, groups, home) in [
            ("root", 0, 0, vec![], "/root"),
            ("dev", 7, 8, vec![50], "/home/dev"),
            ("7", 7, 8, vec![50], "/home/dev"),
            ("dev:staff", 7, 50, vec![], "/home/dev"),
            ("9", 9, 0, vec![], "/"),
            ("9:9", 9, 9, vec![], "/"),
        ] {
            assert_eq!(find(user), Ok((uid, gid, groups, home.into())), "{user}");
        }
        for user in ["nobody", "dev:nogroup", "4294967295", "-1"] {
            assert!(find(user).is_err(), "{user}");
        }
    }

    #[test]
    fn relative_paths_and_tilde_mean_the_folder() {
        for (given, meant) in [
            ("a/b", "/home/user/a/b"),
            ("./a/", "/home/user/a"),
            ("~", "/home/user"),
            ("~//a", "/home/user/a"),
            ("~a", "/home/user/~a"),
            ("/etc//hosts", "/etc/hosts"),
        ] {
            assert_eq!(Account::resolve(HOME, given).to_str(), Some(meant));
        }
    }
}
