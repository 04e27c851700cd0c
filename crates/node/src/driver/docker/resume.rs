//! Finds the place in Docker's log at which a relay broke off, as it does when Docker restarts under a container.
//!
//! The two have no numbering in common, and Docker's log may have lost its beginning. So the place is found by the last
//! lines in the task's files, and where the container has repeated those, by the time at which they were written.

use drover_model::Timestamp;

/// How much of the end of the task's files is read. Its last line may be long.
pub(super) const TAIL_BYTES: u64 = 1 << 20;
/// How much of the last whole lines is compared.
const COMPARED_BYTES: usize = 1 << 10;

/// Looks through one stream of Docker's log.
pub(super) struct Search<Place> {
    wanted: Vec<u8>,
    written_at: Timestamp,
    /// How many bytes the files have after their last whole line.
    pub unfinished: u64,
    /// The end of what has been read.
    window: Vec<u8>,
    /// The entry with which the wanted lines end, and how far its time is from theirs.
    best: Option<(Place, u64)>,
}

/// Docker's log may have replaced the other bytes.
fn ascii(bytes: &[u8]) -> impl Iterator<Item = u8> {
    bytes.iter().copied().filter(u8::is_ascii)
}

impl<Place: Copy> Search<Place> {
    pub(super) fn new(tail: &[u8], written_at: Timestamp) -> Self {
        let whole = tail.iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
        let mut wanted: Vec<_> = ascii(&tail[..whole]).collect();
        wanted.drain(..wanted.len().saturating_sub(COMPARED_BYTES));
        Self { wanted, written_at, unfinished: (tail.len() - whole) as u64, window: Vec::new(), best: None }
    }

    /// Whether there is a whole line to look for.
    pub(super) fn is_possible(&self) -> bool {
        !self.wanted.is_empty()
    }

    pub(super) fn read(&mut self, place: Place, at: Timestamp, text: &[u8]) {
        self.window.extend(ascii(text));
        let distance = at.0.abs_diff(self.written_at.0);
        if self.is_possible()
            && self.window.ends_with(&self.wanted)
            && self.best.is_none_or(|(_, best)| distance < best)
        {
            self.best = Some((place, distance));
        }
        if self.window.len() > 2 * COMPARED_BYTES {
            self.window.drain(..self.window.len() - COMPARED_BYTES);
        }
    }

    pub(super) fn found(&self) -> Option<Place> {
        self.best.map(|(place, _)| place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The entries come a tick apart, and their places are their times.
    fn search(tail: &[u8], written_at: i64, entries: &[&str]) -> (Option<i64>, u64) {
        let mut search = Search::new(tail, Timestamp(written_at));
        for (at, text) in (1..).zip(entries) {
            search.read(at, Timestamp(at), text.as_bytes());
        }
        (search.found(), search.unfinished)
    }

    #[test]
    fn the_last_whole_lines_are_found_whatever_their_time_and_encoding() {
        assert_eq!(search(b"a\n\xffb\nha", 9, &["a\n", "\u{fffd}b\n", "half\n", "b\n"]), (Some(2), 2));
    }

    #[test]
    fn lines_that_repeat_are_told_apart_by_their_time() {
        assert_eq!(search(b"tick\ntick\n", 3, &["tick\n"; 5]), (Some(3), 0));
    }

    #[test]
    fn lines_that_docker_has_dropped_are_not_found() {
        assert_eq!(search(b"gone\n", 0, &["later\n"]), (None, 0));
    }
}
