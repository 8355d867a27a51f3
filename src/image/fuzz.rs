//! What must hold of unpacking, whatever the bytes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::layout::{self, Document};
use super::{Error, ImageStore, Layer, Room, Tarball, layer_id};

const ROOM: Room = Room { image_bytes: 1 << 20, new_bytes: 1 << 20 };
const BLOCK: usize = 512;

/// Takes the bytes as an image, as a layer on top of itself, and as a manifest. Nothing beside the
/// roots may change, and a fault must be put down to the input.
pub fn unpack(data: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let [store, bystander] = ["store", "bystander"].map(|it| folder.path().join(it));
    fs::write(&bystander, "").unwrap();
    let images = ImageStore::open(store.clone()).unwrap();
    let (tarball, before) = (with_checksums(data), state(&bystander));

    let imported = images.import(&tarball[..], "owner", ROOM).map(drop);
    let stacked = (0..2).try_fold(None, |below: Option<Layer>, _| {
        let mut draft = images.draft(below.as_ref(), ROOM)?;
        let digest = super::unpack(&tarball[..], Tarball::Layer, &mut draft)?;
        images.install(draft, &layer_id(below.as_ref().map(Layer::id), &digest)).map(Some)
    });
    let layers = stacked.map(drop);
    for result in [&imported, &layers] {
        assert!(!matches!(result, Err(Error::Io(_))), "{result:?}");
    }
    images.collect().unwrap();
    assert_eq!(fs::read_dir(store.join("roots")).unwrap().count(), 0);
    assert_eq!(fs::read_dir(store.join("staging")).unwrap().count(), 0);
    assert_eq!((fs::read_dir(&folder).unwrap().count(), state(&bystander)), (2, before));
    folder.close().unwrap();

    if let Ok(Document::Index { manifests }) = Document::parse(data)
        && let Ok(path) = layout::choose(&manifests).and_then(layout::path_of)
    {
        assert_eq!(Path::new(&path).parent(), Some(Path::new("blobs/sha256")));
    }
}

fn state(file: &Path) -> [i64; 3] {
    let meta = file.symlink_metadata().unwrap();
    [meta.ino() as i64, meta.ctime(), meta.ctime_nsec()]
}

/// A fuzzer would hardly ever get a header's checksum right.
fn with_checksums(data: &[u8]) -> Vec<u8> {
    let mut tarball = data.to_vec();
    for block in tarball.chunks_exact_mut(BLOCK) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        if block[257..].starts_with(b"ustar") {
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    tarball
}
