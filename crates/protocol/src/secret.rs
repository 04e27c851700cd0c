//! Random secrets, their hashes, and the introduction token.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use drover_model::trust::Digest;
use ring::rand::{SecureRandom, SystemRandom};

/// Bytes from the operating system's generator.
///
/// # Panics
/// If the kernel has none to give: nothing safe can be done then.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

pub fn digest(bytes: &[u8]) -> Digest {
    let mut digest = Digest([0; 32]);
    digest.0.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    digest
}

const INTRO_PREFIX: &str = "drover-intro-1.";

/// Lets a client join, and tells it which certificate authority to trust.
#[derive(Clone, PartialEq)]
pub struct IntroToken {
    /// The hash of the authority's public key.
    pub authority: Digest,
    pub secret: [u8; 32],
}

impl IntroToken {
    /// The hash under which the servers store the token.
    pub fn id(&self) -> Digest {
        digest(&self.secret)
    }
}

impl fmt::Display for IntroToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{INTRO_PREFIX}{}", URL_SAFE_NO_PAD.encode([self.authority.0, self.secret].concat()))
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("this is not a whole drover introduction token: make one with `drover node intro create`")]
pub struct BadIntroToken;

impl FromStr for IntroToken {
    type Err = BadIntroToken;

    fn from_str(text: &str) -> Result<Self, BadIntroToken> {
        let parse = || {
            let bytes = URL_SAFE_NO_PAD.decode(text.trim().strip_prefix(INTRO_PREFIX)?).ok()?;
            let (authority, secret) = bytes.split_first_chunk()?;
            Some(Self { authority: Digest(*authority), secret: secret.try_into().ok()? })
        };
        parse().ok_or(BadIntroToken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_being_pasted_but_not_being_cut() {
        let token = IntroToken { authority: digest(b"authority"), secret: [7; 32] };
        let text = token.to_string();
        assert!(format!(" {text}\r\n").parse() == Ok(token));
        assert!(text[..text.len() - 4].parse::<IntroToken>() == Err(BadIntroToken));
    }
}
