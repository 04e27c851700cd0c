//! The envelope of every stored file: a magic number, a format version, and a checksum.

use std::io;

use bytes::Bytes;
use drover_model::Format;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::FORMAT;

/// The first eight bytes of a file, which say what it is.
pub(crate) type Magic = &'static [u8; 8];

/// Each message is written to follow the file's name.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum FormatError {
    #[error("is not a drover file of this kind")]
    Foreign,
    #[error("has format {0}, and this release reads formats up to {FORMAT}: run a newer drover")]
    TooNew(u32),
    #[error("is damaged at byte {0}")]
    Damaged(usize),
    #[error("cannot be read: {0}")]
    Unreadable(String),
}

impl From<FormatError> for io::Error {
    fn from(error: FormatError) -> Self {
        io::Error::new(io::ErrorKind::InvalidData, format!("stored data {error}"))
    }
}

/// `format` should be the oldest that can hold the contents, so that older releases can open the file when possible.
pub(super) fn header(magic: Magic, format: Format) -> Vec<u8> {
    [&magic[..], &format.number().to_le_bytes()].concat()
}

/// Checks the header, and returns the bytes after it.
pub(super) fn after_header(magic: Magic, bytes: &[u8]) -> Result<&[u8], FormatError> {
    let (format, rest) = bytes.strip_prefix(magic).and_then(<[u8]>::split_first_chunk).ok_or(FormatError::Foreign)?;
    check_format(u32::from_le_bytes(*format))?;
    Ok(rest)
}

pub(super) fn check_format(format: u32) -> Result<(), FormatError> {
    if format > FORMAT { Err(FormatError::TooNew(format)) } else { Ok(()) }
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FormatError> {
    drover_protocol::decode(bytes).map_err(|error| FormatError::Unreadable(error.to_string()))
}

pub(crate) fn wrap<T: Serialize>(magic: Magic, format: Format, value: &T) -> io::Result<Bytes> {
    let mut bytes = header(magic, format);
    rmp_serde::encode::write_named(&mut bytes, value).map_err(io::Error::other)?;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    Ok(bytes.into())
}

pub(crate) fn unwrap<T: DeserializeOwned>(magic: Magic, bytes: &[u8]) -> Result<T, FormatError> {
    decode(verify(magic, bytes)?)
}

/// Verifies the header and checksum, and returns the body.
pub(super) fn verify(magic: Magic, bytes: &[u8]) -> Result<&[u8], FormatError> {
    let (body, checksum) = after_header(magic, bytes)?.split_last_chunk().ok_or(FormatError::Damaged(bytes.len()))?;
    if crc32fast::hash(&bytes[..bytes.len() - checksum.len()]) != u32::from_le_bytes(*checksum) {
        return Err(FormatError::Unreadable("its checksum does not match, so it is damaged or cut short".into()));
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAGIC: Magic = b"drvrtest";

    #[test]
    fn no_change_to_a_file_goes_unnoticed() {
        let whole = wrap(MAGIC, Format::One, &vec!["one", "two"]).unwrap();
        assert_eq!(unwrap::<Vec<String>>(MAGIC, &whole).unwrap(), ["one", "two"]);
        for at in 0..whole.len() {
            let mut changed = whole.to_vec();
            changed[at] ^= 1;
            assert!(unwrap::<Vec<String>>(MAGIC, &changed).is_err(), "byte {at} changed");
            assert!(unwrap::<Vec<String>>(MAGIC, &whole[..at]).is_err(), "cut at {at}");
        }
    }

    #[test]
    fn a_newer_format_is_named_as_such() {
        let mut bytes = wrap(MAGIC, Format::NEWEST, &()).unwrap().to_vec();
        bytes[8] += 1;
        assert_eq!(unwrap::<()>(MAGIC, &bytes), Err(FormatError::TooNew(FORMAT + 1)));
    }
}
