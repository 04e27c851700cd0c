//! Signs a GET of S3 by AWS Signature Version 4.

use drover_model::job::Texts;
use jiff::Timestamp;
use ring::{digest, hmac};

use crate::http::{Target, authority};

#[derive(Clone)]
pub(crate) struct Keys {
    pub id: String,
    pub secret: String,
    pub session_token: Option<String>,
}

/// The headers to send. The target's query must be sorted by name.
pub(crate) fn sign(target: &Target, keys: &Keys, region: &str, now: Timestamp) -> Texts {
    let time = now.strftime("%Y%m%dT%H%M%SZ").to_string();
    let date = now.strftime("%Y%m%d").to_string();
    let body_hash = sha256("");
    let mut headers = Texts::new();
    headers.insert("host".into(), authority(&target.url).into());
    headers.insert("x-amz-content-sha256".into(), body_hash.clone());
    headers.insert("x-amz-date".into(), time.clone());
    if let Some(token) = &keys.session_token {
        headers.insert("x-amz-security-token".into(), token.clone());
    }
    let names = headers.keys().map(String::as_str).collect::<Vec<_>>().join(";");
    let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let canonical_request = format!("GET\n{}\n{}\n{lines}\n{names}\n{body_hash}", target.path, target.query);

    let scope = [&date, region, "s3", "aws4_request"];
    let signing_key = scope.into_iter().fold(format!("AWS4{}", keys.secret).into_bytes(), hmac_sha256);
    let scope = scope.join("/");
    let to_sign = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(&canonical_request));
    let signature = hex::encode(hmac_sha256(signing_key, &to_sign));
    let authorization =
        format!("AWS4-HMAC-SHA256 Credential={}/{scope},SignedHeaders={names},Signature={signature}", keys.id);
    headers.insert("authorization".into(), authorization);
    headers
}

fn sha256(text: &str) -> String {
    hex::encode(digest::digest(&digest::SHA256, text.as_bytes()))
}

fn hmac_sha256(key: Vec<u8>, text: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The keys and the signature are those of the example in S3's documentation.
    #[test]
    fn a_listing_is_signed_as_amazon_documents_it() {
        let url = url::Url::parse("https://examplebucket.s3.amazonaws.com/?max-keys=2&prefix=J").unwrap();
        let secret = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY".into();
        let keys = Keys { id: "AKIAIOSFODNN7EXAMPLE".into(), secret, session_token: None };
        let headers = sign(&url.into(), &keys, "us-east-1", "2013-05-24T00:00:00Z".parse().unwrap());
        assert!(headers["authorization"].ends_with("34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7"));
    }
}
