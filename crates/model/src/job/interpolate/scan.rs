//! Finds the `${...}` in a text.

/// The longest name that is looked for. The limit keeps a text full of unclosed `${` from costing the square of its length.
const MAX_NAME_BYTES: usize = 512;
/// How much of something that is not a name is kept for messages.
const MAX_SHOWN_BYTES: usize = 48;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::job) enum Piece<'a> {
    /// Literal text, with `$${` undone.
    Text(&'a str),
    /// A plain `${name}`.
    Name { name: &'a str, written: &'a str },
    /// The `${` of anything else, such as a shell's `${F%%.*}`; the rest of it follows as further pieces.
    Opening { shown: &'a str },
}

pub(in crate::job) fn pieces(mut rest: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let (piece, length) = first_piece(rest)?;
        rest = &rest[length..];
        Some(piece)
    })
}

/// The plain names in `text`.
pub(in crate::job) fn names(text: &str) -> impl Iterator<Item = &str> {
    pieces(text).filter_map(|piece| if let Piece::Name { name, .. } = piece { Some(name) } else { None })
}

fn first_piece(text: &str) -> Option<(Piece<'_>, usize)> {
    if text.starts_with("$${") {
        return Some((Piece::Text("${"), 3));
    }
    if text.starts_with("${") {
        return Some(reference(&text[..text.floor_char_boundary(MAX_NAME_BYTES)]));
    }
    let end = text.find("${").map_or(text.len(), |at| at - usize::from(text[..at].ends_with('$')));
    (end > 0).then(|| (Piece::Text(&text[..end]), end))
}

fn reference(text: &str) -> (Piece<'_>, usize) {
    let Some((inside, _)) = text[2..].split_once('}') else { return (Piece::Opening { shown: "${" }, 2) };
    let (name, written) = (inside.trim(), &text[..inside.len() + 3]);
    if is_plain(name) {
        return (Piece::Name { name, written }, written.len());
    }
    (Piece::Opening { shown: &written[..written.floor_char_boundary(MAX_SHOWN_BYTES)] }, 2)
}

/// Whether a name is like `NAME`, `attr.cpu.arch` or `meta["any key"]`.
fn is_plain(name: &str) -> bool {
    let (head, indexed) = match name.strip_suffix("\"]").and_then(|name| name.split_once("[\"")) {
        Some((head, _)) => (head, true),
        None => (name, false),
    };
    head.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && head.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
        && (!indexed || ["attr", "meta", "node", "env"].contains(&head))
}
