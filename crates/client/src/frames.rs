//! The bytes in a stream of JSON frames, and a log that is read on from where its stream broke.

use std::io::{self, BufRead, Cursor, Read};
use std::time::Duration;

use drover_wire::fs::StreamFrame;

use crate::{Error, Result};

const REOPEN_DELAY: Duration = Duration::from_secs(1);
const REOPENINGS_MAX: u32 = 60;
/// How far before the end of a log the position of a break is first looked for.
const NEAR_END_BYTES: u64 = 256 << 10;
const MISSED: &str = "\n[drover may have missed some of the log here, while its stream was broken]\n";

/// A position in a log, whose files are numbered.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Position {
    file: u64,
    offset: u64,
}

/// A frame's bytes, and the position just after them. A heartbeat has no bytes.
fn next_frame(source: &mut impl BufRead) -> io::Result<Option<(Vec<u8>, Position)>> {
    let Some(frame) = serde_json::Deserializer::from_reader(source).into_iter().next() else { return Ok(None) };
    let StreamFrame { data, file, offset, .. } = frame?;
    let file = file.and_then(|name| name.rsplit('.').next()?.parse().ok()).unwrap_or(0);
    Ok(Some((data.unwrap_or_default().0.into(), Position { file, offset: offset.unwrap_or(0) })))
}

/// Reads one piece after another, until there is none.
struct Joined<F> {
    next: F,
    piece: Cursor<Vec<u8>>,
}

impl<F: FnMut() -> io::Result<Option<Vec<u8>>>> Read for Joined<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.fill_buf()?.is_empty() {
            let Some(piece) = (self.next)()? else { break };
            self.piece = Cursor::new(piece);
        }
        self.piece.read(buffer)
    }
}

fn joined(next: impl FnMut() -> io::Result<Option<Vec<u8>>>) -> impl BufRead {
    io::BufReader::new(Joined { next, piece: Cursor::default() })
}

pub(crate) fn unframed(mut source: impl BufRead) -> impl BufRead {
    joined(move || Ok(next_frame(&mut source)?.map(|(bytes, _)| bytes)))
}

/// Like [`unframed`], for a log that is followed. `open` streams it from so many bytes before its end, or else from
/// its start.
pub(crate) fn resuming<R: BufRead>(
    from_end: Option<u64>,
    open: impl Fn(Option<u64>) -> Result<R>,
) -> Result<impl BufRead> {
    let mut source = open(from_end)?;
    let mut bookmark = Bookmark::default();
    let mut failures = 0;
    Ok(joined(move || {
        let mut error = match next_frame(&mut source) {
            Ok(None) => return Ok(None),
            Ok(Some((bytes, end))) => {
                failures = 0;
                if let Some(unread) = bookmark.unread(bytes, end) {
                    return Ok(Some(unread));
                }
                None
            }
            Err(error) => {
                bookmark.search = Search::NearEnd;
                Some(Error::StreamInterrupted(error))
            }
        };
        // Until a byte has been read there is no position to look for, so the log is opened as at first.
        let reach =
            bookmark.read_to.map_or(from_end, |_| (bookmark.search == Search::NearEnd).then_some(NEAR_END_BYTES));
        let may_have_gap = bookmark.read_to.is_none() && from_end.is_some();
        source = loop {
            if let Some(error) = error {
                if failures == REOPENINGS_MAX || error.is_permanent() {
                    return Err(io::Error::other(error));
                }
                failures += 1;
                std::thread::sleep(REOPEN_DELAY);
            }
            match open(reach) {
                Ok(reopened) => break reopened,
                Err(cause) => error = Some(cause),
            }
        };
        Ok(Some(if may_have_gap { MISSED.into() } else { Vec::new() }))
    }))
}

#[derive(Default)]
struct Bookmark {
    read_to: Option<Position>,
    search: Search,
}

/// Where a reopened stream is, against what has been read.
#[derive(Clone, Copy, Default, PartialEq)]
enum Search {
    /// The stream brings only what is new.
    #[default]
    Over,
    /// The stream has brought nothing yet, and may begin too late.
    NearEnd,
    /// The stream has brought nothing yet, and begins as early as any can.
    FromStart,
    /// The stream began early enough, and repeats what has been read.
    Passing,
}

impl Bookmark {
    /// The new part of a frame. `None` if the log must be opened again, from its start.
    fn unread(&mut self, mut bytes: Vec<u8>, end: Position) -> Option<Vec<u8>> {
        if bytes.is_empty() {
            return Some(bytes);
        }
        let start = Position { offset: end.offset.saturating_sub(bytes.len() as u64), ..end };
        match (self.read_to, self.search) {
            (None, _) | (_, Search::Over) => {}
            (Some(mark), Search::NearEnd) if start > mark => {
                self.search = Search::FromStart;
                return None;
            }
            (Some(mark), Search::FromStart) if start > mark => bytes = [MISSED.as_bytes(), &bytes].concat(),
            (Some(mark), _) if end <= mark => {
                self.search = Search::Passing;
                return Some(Vec::new());
            }
            (Some(mark), _) if start < mark => drop(bytes.drain(..(mark.offset - start.offset) as usize)),
            (Some(_), _) => {}
        }
        *self = Self { read_to: Some(end), search: Search::Over };
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_give_their_bytes_and_a_torn_one_is_an_error() {
        let read = |text: &str| io::read_to_string(unframed(text.as_bytes())).ok();
        assert_eq!(read("{\"Data\":\"YQ==\"}\n{}\n{\"Data\":\"Yg==\"}\n").as_deref(), Some("ab"));
        assert_eq!(read("{\"Data\":\"YQ==\"}\n{\"Da"), None);
    }

    /// What is shown of frames, each with its file and end, after a break at byte 4 of file 1. `!` is a reopening.
    fn after_a_break(frames: &[(&str, u64, u64)]) -> String {
        let mut bookmark = Bookmark { read_to: Some(Position { file: 1, offset: 4 }), search: Search::NearEnd };
        let shown = frames.iter().map(|&(text, file, offset)| bookmark.unread(text.into(), Position { file, offset }));
        String::from_utf8(shown.flat_map(|bytes| bytes.unwrap_or_else(|| "!".into())).collect()).unwrap()
    }

    #[test]
    fn a_reopened_log_repeats_nothing_and_skips_nothing_in_silence() {
        assert_eq!(after_a_break(&[("", 0, 0), ("old", 0, 9), ("ab", 1, 2), ("cdef", 1, 6), ("g", 2, 1)]), "efg");
        assert_eq!(after_a_break(&[("abcd", 1, 4), ("g", 2, 1)]), "g");
        assert_eq!(after_a_break(&[("f", 1, 6), ("abcdef", 1, 6)]), "!ef");
        assert_eq!(after_a_break(&[("z", 3, 1), ("z", 3, 1)]), format!("!{MISSED}z"));
    }
}
