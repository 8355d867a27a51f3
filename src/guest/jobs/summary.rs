//! A line by which a reader can tell one job from another.

const START_CHARS: usize = 45;
/// Scripts tend to start alike, and do their work at the end.
const END_CHARS: usize = 70;

/// The text on one line, without its middle if it is long.
pub fn of(text: &str) -> String {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let characters = lines.flat_map(|line| "; ".chars().chain(line.chars()));
    let (forwards, backwards) = (characters.clone().skip(2), characters.rev());
    if forwards.clone().nth(START_CHARS + END_CHARS).is_none() {
        return forwards.collect();
    }
    let end: Vec<char> = backwards.take(END_CHARS).collect();
    forwards.take(START_CHARS).chain(" … ".chars()).chain(end.into_iter().rev()).collect()
}
