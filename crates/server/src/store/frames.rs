//! The layout of the log file: a header, then one checksummed frame for each write.
//!
//! A frame is written only once the one before it is durable. So a crash can tear the last frame alone, and a bad
//! frame with a good one after it is damage to data that was acknowledged.

use std::io;

use super::envelope::{self, FormatError, Magic};

const MAGIC: Magic = b"drvr-log";
/// The payload's length and checksum, then a checksum of those and of the frame's offset in the file.
const HEAD_BYTES: usize = 12;

/// A log file with no frames.
pub(super) fn empty() -> Vec<u8> {
    envelope::header(MAGIC, drover_model::Format::One)
}

pub(super) fn frame(offset: u64, payload: &[u8]) -> io::Result<Vec<u8>> {
    let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
    let head = [length.to_le_bytes(), crc32fast::hash(payload).to_le_bytes()].concat();
    Ok([&head[..], &head_checksum(offset, &head), payload].concat())
}

fn head_checksum(offset: u64, head: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&offset.to_le_bytes());
    hasher.update(head);
    hasher.finalize().to_le_bytes()
}

fn payload_at(file: &[u8], offset: usize) -> Option<&[u8]> {
    let (head, rest) = file.get(offset..)?.split_first_chunk::<HEAD_BYTES>()?;
    let word = |at: usize| u32::from_le_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]]);
    if head[8..] != head_checksum(offset as u64, &head[..8]) {
        return None;
    }
    rest.get(..word(0) as usize).filter(|payload| crc32fast::hash(payload) == word(4))
}

/// The payloads of the whole frames, and where they end. Anything after that is a torn write.
pub(super) fn read(file: &[u8]) -> Result<(Vec<&[u8]>, usize), FormatError> {
    let mut end = file.len() - envelope::after_header(MAGIC, file)?.len();
    let mut payloads = Vec::new();
    while let Some(payload) = payload_at(file, end) {
        payloads.push(payload);
        end += HEAD_BYTES + payload.len();
    }
    if (end..file.len()).any(|offset| payload_at(file, offset).is_some()) {
        return Err(FormatError::Damaged(end));
    }
    Ok((payloads, end))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file of three frames, and where each begins.
    fn file() -> (Vec<u8>, Vec<usize>) {
        let mut file = empty();
        let mut starts = Vec::new();
        for payload in ["first", "second", "third"] {
            starts.push(file.len());
            file.extend(frame(file.len() as u64, payload.as_bytes()).unwrap());
        }
        (file, starts)
    }

    #[test]
    fn a_last_write_torn_anywhere_is_dropped_and_the_rest_kept() {
        let (whole, starts) = file();
        assert_eq!(read(&whole).unwrap().0.len(), 3);
        for at in starts[2]..whole.len() {
            let mut holed = whole.clone();
            holed[at] ^= 0xff;
            for torn in [&whole[..at], &holed] {
                assert_eq!(read(torn), Ok((vec![&b"first"[..], b"second"], starts[2])), "torn at {at}");
            }
        }
    }

    #[test]
    fn damage_before_the_last_write_is_never_read_past() {
        let (whole, starts) = file();
        for at in starts[0]..starts[2] {
            let mut damaged = whole.clone();
            damaged[at] ^= 0x10;
            let frame = if at < starts[1] { starts[0] } else { starts[1] };
            assert_eq!(read(&damaged), Err(FormatError::Damaged(frame)), "byte {at}");
        }
    }
}
