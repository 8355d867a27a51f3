//! Tables for people.

use serde_json::Value;

/// The heading of a column that is left out if it is empty, as it is outside a cluster.
pub const HOST: &str = "HOST";

/// Each column is as wide as its longest cell, and the first row is the heading.
pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let is_shown = |&column: &usize| {
        heading[column] != HOST || rows[1..].iter().any(|row| !row[column].is_empty())
    };
    let shown: Vec<_> = (0..N).filter(is_shown).collect();
    let line = |row: &[String; N]| {
        let cells: String =
            shown.iter().map(|&it| format!("{:1$}  ", row[it], widths[it])).collect();
        format!("{}\n", super::printable(cells.trim_end()))
    };
    rows.iter().map(line).collect()
}

/// Such as `3m` or `2d`.
pub fn span(seconds: i64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|&(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    format!("{}{unit}", seconds.max(0) / size)
}

/// Of a time in unix seconds, or null.
pub fn expiry(time: &Value) -> String {
    let left = time.as_i64().map(|time| time - jiff::Timestamp::now().as_second());
    left.map_or("never".into(), |left| format!("in {}", span(left)))
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or("-").into()
}
