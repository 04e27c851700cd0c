//! Browser sessions, which stand in for an ACL token so that the token itself is never stored in a browser.

use drover_model::trust::Digest;
use drover_model::{AccessorId, Index, Timestamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::{AccessRejection, Rejection, State, Txn};

/// How many sessions one token may have. One more ends the session that would expire first.
const PER_TOKEN_MAX: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sessions {
    /// By the hash of the session's secret.
    all: OrdMap<Digest, Session>,
    pub(crate) modified: Index,
}

/// A browser session or a one-time link, and the token that it stands for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub token: AccessorId,
    pub expires: Timestamp,
    pub kind: SessionKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum SessionKind {
    /// A one-time link, which can only be exchanged for a session.
    Link,
    /// The session's secret opens pages. API calls also need the key that has this hash.
    Session { key: Digest },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum SessionCommand {
    /// Creates a session or link. `link`, if given, must still be valid, and is used up.
    Grant {
        secret: Digest,
        #[serde(rename = "pass")]
        session: Session,
        link: Option<Digest>,
    },
    End(Digest),
}

impl State {
    /// The session with this secret, unless it has expired.
    pub fn session(&self, secret: &Digest, now: Timestamp) -> Option<&Session> {
        self.sessions.all.get(secret).filter(|session| now < session.expires)
    }
}

impl Txn<'_> {
    pub(crate) fn session(&mut self, command: &SessionCommand) -> Result<(), Rejection> {
        match command {
            SessionCommand::Grant { secret, session, link } => self.create_session(*secret, session, link.as_ref())?,
            SessionCommand::End(secret) => drop(self.state.sessions.all.remove(secret)),
        }
        self.state.sessions.modified = self.now.index;
        Ok(())
    }

    fn create_session(&mut self, secret: Digest, session: &Session, link: Option<&Digest>) -> Result<(), Rejection> {
        let state = &*self.state;
        let now = self.now.at;
        state.token(session.token).ok_or(AccessRejection::NoSuchToken(session.token))?;
        let is_good = |link| {
            state.session(link, now).is_some_and(|link| link.kind == SessionKind::Link && link.token == session.token)
        };
        if !link.is_none_or(is_good) {
            return Err(Rejection::SpentLink);
        }
        let is_invalid = |&(secret, other): &(&Digest, &Session)| {
            Some(secret) == link || other.expires <= now || state.token(other.token).is_none()
        };
        let (invalid, mut kept): (Vec<_>, Vec<_>) = state.sessions.all.iter().partition(is_invalid);
        kept.retain(|(_, other)| other.token == session.token);
        let surplus = kept.iter().min_by_key(|(_, other)| other.expires).filter(|_| kept.len() >= PER_TOKEN_MAX);
        for ended in invalid.iter().chain(surplus).map(|&(secret, _)| *secret).collect::<Vec<_>>() {
            self.state.sessions.all.remove(&ended);
        }
        self.state.sessions.all.insert(secret, session.clone());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use drover_model::acl::{Permissions, Token};

    use super::*;
    use crate::{AccessCommand, Command};

    const TOKEN: AccessorId = AccessorId::from_bits(1);
    const SESSION: SessionKind = SessionKind::Session { key: Digest([0; 32]) };

    fn with_token() -> State {
        let secret = Digest([0; 32]);
        let name = String::new();
        let powers = Permissions::Management;
        let token = Token { accessor: TOKEN, secret, name, permissions: powers, global: true, expires: None };
        let mut state = State::default();
        state.apply(Timestamp(0), &Command::Access(AccessCommand::CreateToken(token))).unwrap();
        state
    }

    /// Each session is valid for 100 nanoseconds.
    fn create_session(
        state: &mut State,
        at: i64,
        secret: u8,
        kind: SessionKind,
        link: Option<u8>,
    ) -> Result<(), Rejection> {
        let session = Session { token: TOKEN, expires: Timestamp(at + 100), kind };
        let command =
            SessionCommand::Grant { secret: Digest([secret; 32]), session, link: link.map(|byte| Digest([byte; 32])) };
        state.apply(Timestamp(at), &Command::Session(command)).map(drop)
    }

    #[test]
    fn a_link_works_once_and_not_late() {
        let mut state = with_token();
        create_session(&mut state, 0, 1, SessionKind::Link, None).unwrap();
        create_session(&mut state, 0, 2, SessionKind::Link, None).unwrap();
        assert_eq!(create_session(&mut state, 50, 3, SESSION, Some(1)), Ok(()));
        assert_eq!(create_session(&mut state, 50, 4, SESSION, Some(1)), Err(Rejection::SpentLink));
        assert_eq!(create_session(&mut state, 100, 4, SESSION, Some(2)), Err(Rejection::SpentLink));
        assert_eq!(
            create_session(&mut state, 100, 4, SESSION, Some(3)),
            Err(Rejection::SpentLink),
            "a session is no link"
        );
    }

    #[test]
    fn sessions_do_not_pile_up() {
        let mut state = with_token();
        for number in 0..70 {
            create_session(&mut state, number.into(), number, SESSION, None).unwrap();
        }
        assert_eq!(Vec::from_iter(state.sessions.all.keys().map(|secret| secret.0[0])), Vec::from_iter(6..70));
        create_session(&mut state, 500, 99, SESSION, None).unwrap();
        assert_eq!(state.sessions.all.len(), 1);
    }
}
