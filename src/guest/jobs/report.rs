//! Writes the report on a job.

use super::job::Job;
use super::port::PortWatch;
use super::text::{self, ElidedText};
use crate::guest::Result;
use crate::guest::log::Spool;
use crate::wire::{CHUNK_BYTES, Cursor, Note, RefusalKind, Report, ReportOptions, Truncation};

/// Redraws can shrink to nothing, so this much is looked at from each end whatever the budget.
const MIN_WINDOW: usize = 1 << 20;

/// Reports on the output from `cursor`, or else from where the last report ended.
pub fn write(job: &mut Job, cursor: Option<Cursor>, options: ReportOptions) -> Result<Report> {
    let (from, end) = (cursor.unwrap_or(job.cursor), job.output.end());
    if from.stdout > end.stdout || from.stderr > end.stderr {
        return Err(RefusalKind::Invalid.because(
            "the cursor is past the end of this job's output; pass one that this job returned, \
             or \"0\" to start over",
        ));
    }
    let (mut stdout, stdout_end) =
        read(&job.output.log.spools[0], from.stdout, options, job.is_live());
    let (stderr, stderr_end) = read(&job.output.log.spools[1], from.stderr, options, job.is_live());
    if job.has_terminal && !options.raw {
        [&mut stdout.start, &mut stdout.end]
            .into_iter()
            .for_each(|it| *it = it.replace("\r\n", "\n"));
    }
    job.cursor = Cursor { stdout: stdout_end, stderr: stderr_end };

    let outcome = job.outcome();
    let (value, error) =
        (outcome.and_then(|o| o.value.as_deref()), outcome.and_then(|o| o.error.as_deref()));
    let [value_text, error_text] =
        [value, error].map(|text| ElidedText::whole(text.unwrap_or_default()));
    let ([stdout, stderr, value_text, error_text], cuts) =
        fit([stdout, stderr, value_text, error_text], options);
    let cut = cuts.contains(&true) || outcome.is_some_and(|outcome| outcome.cut);
    let mut report = Report {
        status: job.status(),
        stdout,
        stderr,
        duration_ms: job.duration().as_millis() as u64,
        exit_code: outcome.and_then(|outcome| outcome.exit_code),
        signal: outcome.and_then(|outcome| outcome.signal),
        value: value.map(|_| value_text),
        error: error.map(|_| error_text),
        images: job.images.iter().filter(|_| !job.delivered || cursor.is_some()).cloned().collect(),
        state_lost: job.state_lost,
        left_behind: job.left_behind(),
        port_ready: job.port.as_ref().map(PortWatch::is_ready),
        notes: job.notes.clone(),
        pid: job.user_pid,
        ..Report::default()
    };
    report.notes.extend(job.port.as_ref().and_then(PortWatch::note).map(Note::from));
    if cut {
        let [_, _, value_cut, error_cut] = cuts;
        report.truncation = Some(truncation(job, [value_cut, error_cut]));
    }
    job.id_given_out |= cut || job.is_live();
    report.cursor = job.id_given_out.then_some(job.cursor);
    Ok(report)
}

/// Whether a report from `cursor` would have any.
pub fn has_output(job: &Job, cursor: Option<Cursor>) -> bool {
    let Cursor { stdout, stderr } = cursor.unwrap_or(job.cursor);
    job.output.log.spools.iter().zip([stdout, stderr]).any(|(spool, from)| {
        // A report holds back the start of a character or of an escape code.
        let start = spool.read(from.min(spool.len()), spool.len().min(from.saturating_add(64)));
        from > spool.len() || spool.len() - from > text::unfinished(&start) as u64
    })
}

/// For a reader who gets the output from the log.
pub fn without_output(job: &mut Job) -> Result<Report> {
    let unread = job.cursor;
    let report = write(job, Some(job.output.end()), ReportOptions::raw(0, CHUNK_BYTES));
    job.cursor = unread;
    report
}

/// Returns the text, and the offset at which it ends.
fn read(spool: &Spool, from: u64, options: ReportOptions, growing: bool) -> (ElidedText, u64) {
    let mut excerpt = spool.excerpt(from, options.max_bytes.max(MIN_WINDOW));
    let last = if excerpt.end.is_empty() { &mut excerpt.start } else { &mut excerpt.end };
    let held = if growing { text::unfinished(last) } else { 0 };
    last.truncate(last.len() - held);
    let [start, end] = [excerpt.start, excerpt.end].map(|bytes| {
        let text = String::from_utf8_lossy(&bytes).into_owned();
        if options.raw { text } else { text::render(text) }
    });
    (ElidedText { start, gap: excerpt.gap, end }, spool.len() - held as u64)
}

/// Clips the parts to a shared budget, and says which lost something.
fn fit(parts: [ElidedText; 4], options: ReportOptions) -> ([String; 4], [bool; 4]) {
    let mut budget = options.max_bytes;
    loop {
        let shares = text::share(budget, parts.each_ref().map(ElidedText::len));
        let clipped: [_; 4] = std::array::from_fn(|index| parts[index].clip(shares[index]));
        let is_too_large = options.encoded.is_some_and(|limit| {
            clipped.iter().map(|(text, _)| limit.size_of(text)).sum::<usize>() > limit.max_bytes
        });
        if !is_too_large || budget == 0 {
            let cuts = clipped.each_ref().map(|&(_, cut)| cut);
            return (clipped.map(|(text, _)| text), cuts);
        }
        budget = budget / 8 * 7;
    }
}

/// Saves each stream that has anything in it, and the value and the error if they were cut.
fn truncation(job: &mut Job, results_cut: [bool; 2]) -> Truncation {
    let texts = job.outcome().map(|outcome| [outcome.value.clone(), outcome.error.clone()]);
    let output = &mut job.output;
    for ((spool, text), cut) in
        output.results.iter_mut().zip(texts.unwrap_or_default()).zip(results_cut)
    {
        if let Some(text) = text.filter(|_| cut && spool.len() == 0) {
            spool.append(text.as_bytes());
        }
    }
    let path = |spool: &mut Spool| {
        (spool.len() > 0).then(|| spool.save())?.map(|path| path.display().to_string())
    };
    let [stdout, stderr, _] = &mut output.log.spools;
    let [stdout_path, stderr_path] = [stdout, stderr].map(path);
    let [value_path, error_path] = output.results.each_mut().map(path);
    let is_short = |spool: &Spool| spool.disk() < spool.len();
    let end = output.end();
    Truncation {
        stdout_bytes: end.stdout,
        stderr_bytes: end.stderr,
        stdout_path,
        stderr_path,
        value_path,
        error_path,
        files_cut: output.log.spools[..2].iter().chain(&output.results).any(is_short),
    }
}
