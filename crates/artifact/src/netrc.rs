//! The logins in the agent's `.netrc`.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use url::Url;

use crate::http::{authority, user_info};

const BYTES_MAX: u64 = 1 << 20;

/// The default has no logins.
#[derive(Default)]
pub struct Netrc(Vec<Login>);

#[derive(Default)]
struct Login {
    /// Empty for the `default` entry, which is never used: it would go to any host that a job names.
    machine: String,
    user: String,
    password: String,
}

impl Netrc {
    /// Reads the file that `NETRC` names, or else `~/.netrc`, if there is one.
    pub fn from_env() -> Self {
        let path = std::env::var_os("NETRC").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".netrc")));
        let mut bytes = Vec::new();
        if let Some(file) = path.and_then(|path| File::open(path).ok()) {
            file.take(BYTES_MAX).read_to_end(&mut bytes).ok();
        }
        Self::parse(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}'))
    }

    fn parse(text: &str) -> Self {
        let mut is_in_macro = false;
        let lines = text.lines().map(str::trim).filter(|line| {
            is_in_macro = line.starts_with("macdef ") || (is_in_macro && !line.is_empty());
            !is_in_macro && !line.starts_with('#')
        });
        let mut words = lines.flat_map(str::split_whitespace);
        let mut logins: Vec<Login> = Vec::new();
        while let Some(keyword) = words.next() {
            let mut value = || words.next().unwrap_or_default().to_owned();
            match (keyword, logins.last_mut()) {
                ("machine", _) => logins.push(Login { machine: value(), ..Login::default() }),
                ("default", _) => logins.push(Login::default()),
                ("login", Some(login)) => login.user = value(),
                ("password", Some(login)) => login.password = value(),
                ("account", _) => drop(value()),
                _ => {}
            }
        }
        Self(logins)
    }

    /// `url` with the login for its host, unless it has a user of its own.
    pub(crate) fn with_login(&self, url: &Url) -> Url {
        let find =
            |host: &str| self.0.iter().find(|login| !host.is_empty() && login.machine.eq_ignore_ascii_case(host));
        let login = find(authority(url)).or_else(|| find(url.host_str()?)).filter(|_| user_info(url).is_none());
        let mut url = url.clone();
        if let Some(Login { user, password, .. }) = login {
            // `Url` takes a `%` for an escape that is there already.
            let [user, password] = [user, password].map(|text| text.replace('%', "%25"));
            url.set_username(&user).and_then(|()| url.set_password(Some(&password))).ok();
        }
        url
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_the_host_that_it_names() {
        let netrc = Netrc::parse(
            "# machine c.test login no\nmachine a.test login me\n password p%41@:\nmacdef m\nlogin no\n\n\
             machine a.test:8 login other password x\ndefault login any password y",
        );
        let login = |url| user_info(&netrc.with_login(&Url::parse(url).unwrap()));
        assert_eq!(login("https://A.test/x").unwrap(), "me:p%41@:");
        assert_eq!(login("https://a.test:8/x").unwrap(), "other:x");
        assert_eq!(login("https://own@a.test/x").unwrap(), "own");
        assert_eq!(login("https://c.test/x"), None);
    }
}
