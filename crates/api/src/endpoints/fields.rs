//! Checks that the fields of many requests share.

use drover_model::job::Texts;
use drover_wire::decode::DecodeError;

use crate::error::{Error, Result};

const NAME_CHARS_MAX: usize = 128;
const DESCRIPTION_CHARS_MAX: usize = 256;
const META_BYTES_MAX: usize = 64 << 10;

/// Refuses a `field` that repeats what the path says, unless the two agree.
pub(super) fn check_matches_path(field: &str, given: Option<&str>, in_path: &str) -> Result<()> {
    match given {
        Some(given) if given != in_path => {
            Err(Error::invalid(format_args!("`{field}` is {given:?}, but the path says {in_path:?}")))
        }
        _ => Ok(()),
    }
}

/// The `Name` of a namespace, pool, policy or role, from the path or else the body. It goes into paths and globs, so it
/// is kept plain.
pub(super) fn plain_name(given: Option<String>, in_path: &str) -> Result<String> {
    let name = if in_path.is_empty() {
        given.ok_or(DecodeError::MissingField("Name"))?
    } else {
        check_matches_path("Name", given.as_deref(), in_path)?;
        in_path.to_owned()
    };
    if name.len() > NAME_CHARS_MAX || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Err(Error::invalid(format_args!(
            "{name:?} cannot be a name: use up to {NAME_CHARS_MAX} letters, digits, dashes and underscores"
        )));
    }
    Ok(name)
}

/// A line of free text, such as a description.
pub(super) fn short_text(field: &str, text: String) -> Result<String> {
    if text.chars().count() > DESCRIPTION_CHARS_MAX {
        return Err(Error::invalid(format_args!("`{field}` is over {DESCRIPTION_CHARS_MAX} characters")));
    }
    Ok(text)
}

pub(super) fn meta(meta: Texts) -> Result<Texts> {
    if total_bytes(&meta) > META_BYTES_MAX {
        return Err(Error::invalid(format_args!("`Meta` is over {} KiB", META_BYTES_MAX >> 10)));
    }
    Ok(meta)
}

/// The size of all the keys and values together.
pub(super) fn total_bytes<'a>(entries: impl IntoIterator<Item = (&'a String, &'a String)>) -> usize {
    entries.into_iter().map(|(key, value)| key.len() + value.len()).sum()
}

/// Drops an object in which nothing is set, which is how Go sends one that is absent.
pub(super) fn non_blank<T: Default + PartialEq>(object: Option<T>) -> Option<T> {
    object.filter(|object| *object != T::default())
}
