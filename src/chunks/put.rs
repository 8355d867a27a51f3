//! Adds a folder to the chunk store. The slow part is done before the index is locked.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::index::Index;
use super::pack::{self, Extent, PackReader, PackWriter};
use super::{ChunkStore, Chunker, Cut, Hash};

const BUFFER_BYTES: usize = 256 << 10;
const LOCK_POLL: Duration = Duration::from_millis(20);

/// The chunks that were read or written of late. Any other is read before it is shared, or a good
/// checkpoint could be given up for one that has rotted.
#[derive(Default)]
pub(super) struct KnownGood {
    ids: HashSet<i64>,
    since: Option<Instant>,
}

impl KnownGood {
    const LIFETIME: Duration = Duration::from_secs(3600);
    const MOST: usize = 400_000;

    fn ids(&mut self) -> &mut HashSet<i64> {
        if self.ids.len() > Self::MOST || self.since.is_none_or(|at| at.elapsed() > Self::LIFETIME)
        {
            *self = Self { ids: HashSet::new(), since: Some(Instant::now()) };
        }
        &mut self.ids
    }
}

/// A file on its way into the store.
struct Source {
    name: String,
    file: File,
    /// Each chunk's hash and size.
    chunks: Vec<(Hash, u32)>,
}

impl ChunkStore {
    /// Stores the files in `folder`, durably, and all or nothing. It fails as if the disk were full
    /// rather than add more than `max_bytes`, and gives up unless `go_on` says so. Blocks.
    pub fn put(
        &self,
        name: &str,
        folder: &Path,
        max_bytes: u64,
        go_on: &dyn Fn() -> bool,
    ) -> io::Result<()> {
        let mut pack = PackWriter::new(&self.packs, max_bytes)?;
        let (id, mut may_be_committed) = (pack.id, false);
        let check = || if go_on() { Ok(()) } else { Err(io::Error::other("packing was given up")) };
        self.being_written.lock().insert(id);
        let stored = (|| {
            let (sources, written) = self.write_new_chunks(folder, &mut pack, &check)?;
            let mut writer = loop {
                match self.writer.try_lock_for(LOCK_POLL) {
                    Some(writer) => break writer,
                    None => check()?,
                }
            };
            let ids = writer.transaction(|index| {
                add_folder(index, name, &sources, written, &mut pack)
                    .inspect(|_| may_be_committed = true)
            })?;
            self.known_good.lock().ids().extend(ids);
            let _next_time_if_not_now = self.take_reserve();
            io::Result::Ok(())
        })();
        drop(pack);
        // A commit that could not be synced may be there all the same, so its pack stays for now.
        if stored.as_ref().is_err_and(|it| !may_be_committed || it.kind() == ErrorKind::StorageFull)
        {
            let _ = fs::remove_file(pack::path(&self.packs, id));
        }
        self.being_written.lock().remove(&id);
        stored
    }

    fn write_new_chunks(
        &self,
        folder: &Path,
        pack: &mut PackWriter,
        check: &dyn Fn() -> io::Result<()>,
    ) -> io::Result<(Vec<Source>, HashMap<Hash, Extent>)> {
        let (mut sources, mut written) = (Vec::new(), HashMap::new());
        let mut reader = PackReader::new(&self.packs)?;
        for entry in fs::read_dir(folder)? {
            let (entry, mut chunks) = (entry?, Vec::new());
            let mut chunker = Chunker::new(Cut::Pages, |data: &[u8]| {
                check()?;
                let hash = super::hash(data);
                chunks.push((hash, data.len() as u32));
                if let Entry::Vacant(new) = written.entry(hash)
                    && !self.has_good_copy(&hash, &mut reader)?
                {
                    new.insert(pack.append(data)?);
                }
                Ok(())
            });
            let file = File::open(entry.path())?;
            io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, &file), &mut chunker)?;
            chunker.finish()?;
            sources.push(Source { name: entry.file_name().to_string_lossy().into(), file, chunks });
        }
        pack.sync().map(|()| (sources, written))
    }

    fn has_good_copy(&self, hash: &Hash, reader: &mut PackReader) -> io::Result<bool> {
        let Some((id, false)) = self.reader.lock().find(hash)? else { return Ok(false) };
        if self.known_good.lock().ids().contains(&id) {
            return Ok(true);
        }
        // It may have been removed just now.
        let Some(chunk) = self.reader.lock().chunk(id).ok().filter(|it| it.hash == *hash) else {
            return Ok(false);
        };
        let is_whole = reader.is_whole(hash, chunk.extent)?;
        match is_whole {
            true => drop(self.known_good.lock().ids().insert(id)),
            false => self.writer.lock().set_damaged(&chunk, true)?,
        }
        Ok(is_whole)
    }
}

/// Other folders may have come and gone since the chunks were looked for. Returns the ids of
/// its chunks.
fn add_folder(
    index: &Index,
    name: &str,
    sources: &[Source],
    mut written: HashMap<Hash, Extent>,
    pack: &mut PackWriter,
) -> io::Result<Vec<i64>> {
    let mut referenced = HashMap::new();
    for Source { name: file_name, file, chunks } in sources {
        let (mut ids, mut offset) = (Vec::with_capacity(chunks.len()), 0);
        for (hash, size) in chunks {
            let mut new_copy = || match written.remove(hash) {
                Some(extent) => Ok(extent),
                None => {
                    let mut data = vec![0; *size as usize];
                    file.read_exact_at(&mut data, offset)?;
                    pack.append(&data)
                }
            };
            ids.push(match referenced.entry(hash) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(unknown) => *unknown.insert(match index.find(hash)? {
                    None => index.insert(hash, *size, new_copy()?)?,
                    Some((id, is_damaged)) => {
                        if is_damaged {
                            index.replace(id, new_copy()?)?;
                        }
                        index.add_reference(id).map(|()| id)?
                    }
                }),
            });
            offset += u64::from(*size);
        }
        index.add_manifest(name, file_name, &ids)?;
    }
    written.into_values().try_for_each(|unused| index.mark_dead(unused))?;
    pack.sync().map(|()| referenced.into_values().collect())
}
