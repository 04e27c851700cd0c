//! What a namespace, pool, policy or role may be called, and how much may be said about it.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::fields::Fields;

const NAME_CHARS_MAX: usize = 128;
const DESCRIPTION_CHARS_MAX: usize = 256;
const META_BYTES_MAX: usize = 64 << 10;

impl Fields {
    /// `Name`, which goes into paths and globs, so is kept plain.
    pub(super) fn plain_name(&mut self, in_path: &str) -> Result<String> {
        let name = self.name("Name", in_path)?;
        if name.len() > NAME_CHARS_MAX || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return Err(Error::invalid(format_args!(
                "{name:?} cannot be a name: use up to {NAME_CHARS_MAX} letters, digits, dashes and underscores"
            )));
        }
        Ok(name)
    }

    /// A line of free text.
    pub(super) fn remark(&mut self, name: &str) -> Result<String> {
        match self.take::<String>(name)? {
            text if text.chars().count() <= DESCRIPTION_CHARS_MAX => Ok(text),
            _ => Err(Error::invalid(format_args!("`{name}` is over {DESCRIPTION_CHARS_MAX} characters"))),
        }
    }

    pub(super) fn meta(&mut self) -> Result<BTreeMap<String, String>> {
        let meta: BTreeMap<String, String> = self.take("Meta")?;
        match meta.iter().map(|(key, value)| key.len() + value.len()).sum() {
            ..=META_BYTES_MAX => Ok(meta),
            _ => Err(Error::invalid(format_args!("`Meta` is over {} KiB", META_BYTES_MAX >> 10))),
        }
    }
}
