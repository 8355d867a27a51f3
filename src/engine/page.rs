//! Long lists, a page at a time. They are in order of id, and a cursor is the last id of the page
//! before.

use std::ops::Bound;

use super::ids::IdKind;
use super::{Code, Result};

pub const SIZE: usize = 50;

pub struct Page<T> {
    pub items: Vec<T>,
    pub next_cursor: Option<String>,
}

/// A range of ids.
pub type Ids<'a> = (Bound<&'a str>, Bound<&'a str>);

pub const ALL: Ids = (Bound::Unbounded, Bound::Unbounded);

pub fn after(kind: IdKind, cursor: Option<&str>) -> Result<Ids<'_>> {
    match cursor {
        None | Some("0") => Ok(ALL),
        Some(id) if kind.has_id(id) => Ok((Bound::Excluded(id), Bound::Unbounded)),
        Some(_) => Err(Code::InvalidArgument
            .because("the cursor is not one of ours; pass a next_cursor, or leave it out")),
    }
}

impl<T> Page<T> {
    pub(super) fn of(items: impl IntoIterator<Item = T>, id: impl Fn(&T) -> &String) -> Self {
        let mut items: Vec<T> = items.into_iter().take(SIZE + 1).collect();
        let next_cursor = (items.len() > SIZE).then(|| id(&items[SIZE - 1]).clone());
        items.truncate(SIZE);
        Self { items, next_cursor }
    }
}
