//! Checks a download against its sum, and finds that sum in a published list.

use std::fs::File;
use std::io::{self, Read};

use drover_model::artifact::{Hash, Sum, file_name};
use drover_model::job::Texts;
use md5::{Digest, Md5};
use ring::digest;
use url::Url;

use crate::ArtifactError;
use crate::http::{Downloader, Target, is_same_site};

const BUFFER_BYTES: usize = 64 << 10;

pub(crate) fn verify(file: File, expected: &Sum) -> Result<(), ArtifactError> {
    let actual = match expected.hash {
        Hash::Md5 => md5(file),
        Hash::Sha1 => sha(file, &digest::SHA1_FOR_LEGACY_USE_ONLY),
        Hash::Sha256 => sha(file, &digest::SHA256),
        Hash::Sha512 => sha(file, &digest::SHA512),
    }?;
    if actual == expected.hex {
        return Ok(());
    }
    Err(ArtifactError::ChecksumMismatch { actual, expected: expected.hex.clone() })
}

fn md5(file: File) -> io::Result<String> {
    let mut hash = Md5::new();
    read_chunks(file, |chunk| hash.update(chunk))?;
    Ok(hex::encode(hash.finalize()))
}

fn sha(file: File, algorithm: &'static digest::Algorithm) -> io::Result<String> {
    let mut hash = digest::Context::new(algorithm);
    read_chunks(file, |chunk| hash.update(chunk))?;
    Ok(hex::encode(hash.finish()))
}

fn read_chunks(mut file: File, mut consume: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        consume(&buffer[..count]);
    }
    Ok(())
}

/// The artifact's sum, from a list such as `sha256sum` or BSD's tools print.
pub(crate) async fn fetch_listed(downloader: &Downloader<'_>, list: &Url) -> Result<Sum, ArtifactError> {
    let request = downloader.request;
    let headers = if is_same_site(&request.source.url, list) { request.headers.clone() } else { Texts::new() };
    let text = downloader.text(&Target::from(request.netrc.with_login(list)), &headers).await;
    let text = text.map_err(|cause| ArtifactError::ChecksumList(cause.into()))?;
    find_sum(&text, &file_name(&request.source.raw_path)).ok_or(ArtifactError::ChecksumNotListed)
}

fn find_sum(list: &str, name: &str) -> Option<Sum> {
    let is_wanted = |file: &str| file.trim_matches(['*', '(', ')']).rsplit('/').next() == Some(name);
    list.trim_start_matches('\u{feff}').lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [sum] => Sum::parse(sum),
        [sum, file] | [_, file, "=", sum] if is_wanted(file) => Sum::parse(sum),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_is_found_in_either_kind_of_list() {
        let [one, two] = ["1", "2"].map(|digit| digit.repeat(32));
        let list = format!("\u{feff}{one} *./a.zip\r\n\r\nMD5 (b.zip) = {two}\r\n");
        let found = ["a.zip", "b.zip", "c.zip"].map(|name| Some(find_sum(&list, name)?.hex));
        assert_eq!(found, [Some(one), Some(two), None]);
    }
}
