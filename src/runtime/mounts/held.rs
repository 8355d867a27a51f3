//! Reads from a checkpoint which files below the slots gVisor will open again, and by what names.
//!
//! Nothing else can tell: the host may have renamed a file since gVisor opened it, and an inotify
//! watch shows nowhere. The state file is private to gVisor, but describes its own types. It is a
//! series of graphs, each a list of numbered objects that refer to each other.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::wire::MOUNTS_DIR;

pub const STATE_FILE: &str = "checkpoint.img";
const MAGIC: &[u8; 8] = b"gVisorSF";
const SIGNATURE_BYTES: u64 = 32;
const IS_GRAPH: u64 = 1 << 63;
const MAX_NESTING: usize = 64;
/// Longer strings are no names.
const MAX_STRING_BYTES: u64 = 4096;
const MAX_FIELDS: u64 = 4096;
const MAX_OBJECTS: usize = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Held {
    #[serde(with = "as_bytes")]
    pub path: PathBuf,
    pub is_folder: bool,
}

impl Held {
    pub fn below(&self, folder: &str) -> Option<Self> {
        let path = self.path.strip_prefix(folder).ok().filter(|path| *path != Path::new(""))?;
        Some(Self { path: path.into(), is_folder: self.is_folder })
    }
}

/// Each path starts with its slot, and comes after its folder.
pub fn read(state: &Path) -> Result<Vec<Held>> {
    let mut file = File::open(state)?;
    let mut head = [[0; 8]; 2];
    file.read_exact(head.as_flattened_mut())?;
    ensure!(head[0] == *MAGIC, "the state file has another format");
    let start = u64::from_be_bytes(head[1]).saturating_add(16);
    let mut attempt = |skipped: u64, is_chunked| {
        file.seek(SeekFrom::Start(start.saturating_add(skipped)))?;
        let input = Input { file: BufReader::new(&file), chunk: is_chunked, types: Vec::new() };
        input.find_dentries()
    };
    // Older versions sign the header, and cut the rest into chunks.
    let graph = attempt(0, None)
        .or_else(|_| attempt(SIGNATURE_BYTES, Some(0)))
        .or_else(|_| attempt(SIGNATURE_BYTES, None))?;
    let mut held: Vec<_> = graph.dentries.keys().filter_map(|&id| graph.held(id)).collect();
    held.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(held)
}

/// As much of an object as is of use here.
enum Value {
    Number(u64),
    Text(Vec<u8>),
    /// The id of the object that it points to, or into.
    Reference(u64),
    Struct(u64, Vec<Value>),
    Fields(Vec<Value>),
    Type(Type),
    Other,
}

struct Type {
    name: Vec<u8>,
    fields: Vec<Vec<u8>>,
}

/// By the ids of the objects that have them.
#[derive(Default)]
struct Graph {
    slots: Option<u64>,
    dentries: HashMap<u64, Dentry>,
    modes: HashMap<u64, u64>,
}

struct Dentry {
    name: Vec<u8>,
    parent: u64,
    /// The object that has its mode.
    inode: u64,
}

impl Graph {
    fn held(&self, id: u64) -> Option<Held> {
        let (mut names, mut at) = (Vec::new(), id);
        while Some(at) != self.slots {
            let dentry = self.dentries.get(&at).filter(|_| names.len() < 2048)?;
            names.push(std::ffi::OsString::from_vec(dentry.name.clone()));
            at = dentry.parent;
        }
        let kind = *self.modes.get(&self.dentries.get(&id)?.inode)? as u32 & libc::S_IFMT;
        let (path, is_folder) = (names.into_iter().rev().collect(), kind == libc::S_IFDIR);
        (is_folder || kind == libc::S_IFREG).then_some(Held { path, is_folder })
    }

    fn add(&mut self, id: u64, value: &Value, types: &[Type]) {
        let Value::Struct(kind, values) = value else { return };
        values.iter().for_each(|value| self.add(id, value, types));
        let Some(kind) = types.get((*kind as usize).wrapping_sub(1)) else { return };
        let Some(name) = kind.name.strip_prefix(b"pkg/sentry/fsimpl/gofer.") else { return };
        let field =
            |name: &str| values.get(kind.fields.iter().position(|it| it == name.as_bytes())?);
        let number = |name: &str| field(name).and_then(Value::number);
        if matches!(name, b"dentry" | b"inode") {
            self.modes.extend(number("mode").map(|mode| (id, mode)));
        }
        match (name, field("name")) {
            (b"filesystem", _) if value.has_text(MOUNTS_DIR) => self.slots = number("root"),
            // gVisor itself makes those again that the guest has deleted.
            (b"dentry", Some(Value::Text(name))) if number("deleted").unwrap_or(0) == 0 => {
                let (parent, inode) =
                    (number("parent").unwrap_or(0), number("inode").unwrap_or(id));
                self.dentries.insert(id, Dentry { name: name.clone(), parent, inode });
            }
            _ => {}
        }
    }
}

impl Value {
    /// Also of an atomic, which is a struct around one.
    fn number(&self) -> Option<u64> {
        match self {
            Self::Number(number) | Self::Reference(number) => Some(*number),
            Self::Struct(_, values) => values.iter().find_map(Self::number),
            _ => None,
        }
    }

    fn has_text(&self, wanted: &str) -> bool {
        match self {
            Self::Text(text) => text == wanted.as_bytes(),
            Self::Struct(_, values) => values.iter().any(|value| value.has_text(wanted)),
            _ => false,
        }
    }
}

struct Input<'a> {
    file: BufReader<&'a File>,
    /// If the file has chunks, what is left of the present one.
    chunk: Option<u32>,
    types: Vec<Type>,
}

impl Input<'_> {
    fn find_dentries(mut self) -> Result<Graph> {
        loop {
            let (header, mut graph) = (self.number()?, Graph::default());
            if header & IS_GRAPH == 0 {
                self.skip(header)?;
                continue;
            }
            self.types.clear();
            let mut left = header & !IS_GRAPH;
            while left > 0 {
                match self.object(0)? {
                    Value::Type(kind) => self.types.push(kind),
                    Value::Number(id) => {
                        let value = self.object(0)?;
                        graph.add(id, &value, &self.types);
                        left -= 1;
                    }
                    _ => bail!("an object has no id"),
                }
                ensure!(self.types.len() + graph.modes.len() + graph.dentries.len() < MAX_OBJECTS);
            }
            if graph.slots.is_some() {
                return Ok(graph);
            }
        }
    }

    fn object(&mut self, depth: usize) -> Result<Value> {
        let tag = self.number()?;
        self.tagged(tag, depth)
    }

    fn tagged(&mut self, tag: u64, depth: usize) -> Result<Value> {
        ensure!(depth < MAX_NESTING, "an object is nested too deeply");
        let depth = depth + 1;
        Ok(match tag {
            // A boolean, an integer or a float.
            0..=4 => Value::Number(self.number()?),
            // Nil.
            5 => Value::Other,
            6 => self.reference(depth)?,
            7 => Value::Text(self.text()?),
            // A slice: its length, its capacity, and where its array is.
            8 => self.number().and(self.number()).and(self.reference(depth))?,
            // An array, or a map. Only the first element, or pair, has tags.
            9 | 10 => {
                let (count, mut tags) = (self.number()?, [None; 2]);
                for _ in 0..count {
                    for known in tags.iter_mut().take(tag as usize - 8) {
                        let tag = known.map_or_else(|| self.number(), Ok)?;
                        self.tagged(*known.insert(tag), depth)?;
                    }
                    if tags.iter().flatten().all(|tag| [5, 12].contains(tag)) {
                        break;
                    }
                }
                Value::Other
            }
            11 => match (self.number()?, self.object(depth)?) {
                (kind, Value::Fields(values)) => Value::Struct(kind, values),
                (kind, only) => Value::Struct(kind, vec![only]),
            },
            12 => Value::Fields(Vec::new()),
            13 => Value::Fields(self.list(|input| input.object(depth))?),
            // An interface.
            14 => self.skip_type(depth).and_then(|()| self.object(depth))?,
            // A complex number.
            15 | 16 => self.number().and(self.number()).map(|_| Value::Other)?,
            17 => Value::Type(Type { name: self.text()?, fields: self.list(Self::text)? }),
            _ => bail!("an object has the unknown tag {tag}"),
        })
    }

    fn list<T>(&mut self, mut read: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let count = Some(self.number()?).filter(|&count| count < MAX_FIELDS);
        (0..count.context("a struct has too many fields")?).map(|_| read(self)).collect()
    }

    /// An object's id, and the steps to a part of it: each an index, or a field's name.
    fn reference(&mut self, depth: usize) -> Result<Value> {
        let (id, steps) = (self.number()?, self.number()?);
        for _ in 0..steps {
            let step = self.number()?;
            self.skip(if step & 1 == 1 { step / 2 + 1 } else { 0 })?;
        }
        if steps > 0 {
            self.skip_type(depth)?;
        }
        Ok(Value::Reference(id))
    }

    fn skip_type(&mut self, depth: usize) -> Result<()> {
        ensure!(depth < MAX_NESTING, "a type is nested too deeply");
        // A named type, a pointer, an array, a slice, a map, or nil.
        let parts = [(1, 0), (0, 1), (1, 1), (0, 1), (0, 2), (0, 0)];
        let (numbers, types) = *parts.get(self.number()? as usize).context("an unknown type")?;
        (0..numbers).try_for_each(|_| self.number().map(drop))?;
        (0..types).try_for_each(|_| self.skip_type(depth + 1))
    }

    fn text(&mut self) -> Result<Vec<u8>> {
        match self.number()? {
            length @ ..=MAX_STRING_BYTES => (0..length).map(|_| Ok(self.byte()?)).collect(),
            length => self.skip(length).map(|()| Vec::new()),
        }
    }

    fn skip(&mut self, bytes: u64) -> Result<()> {
        Ok((0..bytes).try_for_each(|_| self.byte().map(drop))?)
    }

    /// Seven bits to a byte, the lowest first.
    fn number(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        bail!("a number is too long")
    }

    fn byte(&mut self) -> io::Result<u8> {
        let (mut length, mut byte) = ([0; 4], [0]);
        if let Some(left) = &mut self.chunk {
            if *left == 0 {
                self.file.read_exact(&mut length)?;
                *left = u32::from_be_bytes(length);
            }
            *left = left.checked_sub(1).ok_or(io::ErrorKind::InvalidData)?;
        }
        self.file.read_exact(&mut byte).map(|()| byte[0])
    }
}

/// A guest's file names need not be UTF-8.
mod as_bytes {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(from).map(Into::into)
    }
}
